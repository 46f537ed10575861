"""A run's one allocation, and the tensors that are views of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from ...kernels_native.util import round_up
from ..ir import ALIGNMENT, Buffer, View, Views

# For the norms' gains and shifts. They follow the buffers, so that a recorded launch points nowhere
# but into the arena.
_VECTOR_BYTES = 2 << 20


class Arena:
    """Whatever lasts as long as the run holds this object and not its tensors, so that ``close``
    frees the memory even while a traceback keeps the executor alive."""

    def __init__(self, size: int, device: torch.device) -> None:
        size = round_up(size, ALIGNMENT) + _VECTOR_BYTES
        self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self.vectors = self.bytes[-_VECTOR_BYTES:].view(torch.float32)
        #: Where each buffer lies now.
        self.offsets: dict[Buffer, int] = {}
        self._typed = cache(self.bytes.view)
        self._tensors: dict[tuple[object, ...], Tensor] = {}

    def close(self) -> None:
        del self.bytes, self.vectors, self._typed, self._tensors

    def tensor(self, view: View) -> Tensor:
        buffer, offset = view.buffer, self.offsets[view.buffer]
        key = (offset, buffer.shape, buffer.dtype, view.slices)
        if (found := self._tensors.get(key)) is None:
            sizes, strides, start = _geometry(buffer.shape, view.slices)
            start += offset // buffer.dtype.itemsize
            found = self._tensors[key] = self._typed(buffer.dtype).as_strided(sizes, strides, start)
        return found

    def tensors(self, views: Sequence[View]) -> list[Tensor]:
        return [self.tensor(view) for view in views]

    def frames(self, views: Views) -> list[Tensor | None]:
        return [view and self.tensor(view) for view in views]


@lru_cache(maxsize=4096)
def _geometry(
    shape: tuple[int, ...], index: tuple[tuple[int, int, int], ...]
) -> tuple[list[int], list[int], int]:
    """A view's sizes, strides and first element."""
    sizes, strides, start = list(shape), [1] * len(shape), 0
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    for axis, cut in enumerate(index):
        start += cut[0] * strides[axis]
        sizes[axis], strides[axis] = len(range(*cut)), strides[axis] * cut[2]
    return sizes, strides, start
