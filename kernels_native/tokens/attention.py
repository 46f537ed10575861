"""Multi-head attention on torch's SDPA. Tensors here are ``[batch, tokens, heads, width]``."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def attention_bytes(batch: int, tokens: int, heads: int, width: int, dtype: torch.dtype) -> int:
    """What attention takes from torch's allocator while it runs: SDPA has no ``out``."""
    return batch * tokens * heads * (width * dtype.itemsize + 4)


def attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float | None, finite: bool) -> None:
    by_head = (each.transpose(1, 2) for each in (q, k, v))
    result = functional.scaled_dot_product_attention(*by_head, scale=scale).transpose(1, 2)
    if finite:
        torch.nan_to_num(result, out=out)
    else:
        out.copy_(result)
