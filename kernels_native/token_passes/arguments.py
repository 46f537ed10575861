"""What the token passes' launchers ask of their tensors, and how they hand a kernel a vector."""

from __future__ import annotations

import torch
from torch import Tensor

from ..catalog import token_abi
from ..log import warn_once
from ..runtime import DTYPE_CODES

#: How far ahead of its own token a norm asks L2 to fetch.
PREFETCH_BYTES = 4 << 20
UNALIGNED = "its channels are not aligned runs of 8 in one 16-bit dtype"


def is_aligned(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    size = tensor.element_size()
    return inner == 1 and not (tensor.data_ptr() % 16 or any(n * size % 16 for n in outer))


def are_vectors(first: Tensor, *rest: Tensor) -> bool:
    return first.element_size() == 2 and all(
        each.dtype == first.dtype and each.shape[-1] % 8 == 0 and is_aligned(each)
        for each in (first, *rest)
    )


def announce(what: str, reason: str) -> None:
    warn_once(f"{what} runs on torch, because {reason}")


def readable(table: Tensor | None) -> Tensor | None:
    """Usually the very same tensor. The caller holds a copy until its launch is queued."""
    if table is None or (table.dtype in DTYPE_CODES and is_aligned(table)):
        return table
    return table.new_empty(table.shape, dtype=torch.float32).copy_(table)


def packed_table(table: Tensor | None) -> bytes:
    if table is None:
        return b""
    row_stride = table.stride(0) * table.element_size() if table.dim() == 2 else 0
    return token_abi.TABLE.pack(
        base=table.data_ptr(), row_stride=row_stride, dtype=DTYPE_CODES[table.dtype]
    )
