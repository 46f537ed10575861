"""The ``[batch, tokens, heads, width]`` views that the kernels read and write, in 16 bits."""

from __future__ import annotations

from torch import Tensor

from ..catalog import int8_attention


def is_aligned(x: Tensor) -> bool:
    """Whether every head of every token is contiguous, and starts on 16 bytes."""
    *outer, inner = x.stride()
    steps = (stride for stride, size in zip(outer, x.shape, strict=False) if size > 1)
    return inner == 1 and x.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in steps)


def head_tensor(x: Tensor) -> bytes:
    batch, token, head, _ = x.stride()
    return int8_attention.HEAD_TENSOR.pack(
        address=x.data_ptr(), batch_stride=2 * batch, token_stride=2 * token, head_stride=2 * head
    )
