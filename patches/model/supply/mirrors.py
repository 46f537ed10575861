"""Keeps on the card, for one sampling, the small tensors that blocks read from RAM.

Without dynamic VRAM, ComfyUI leaves a block's own tables and scales in pageable memory. A copy from
there holds up the CPU until the card has caught up, so no weight would cross during a kernel.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from ...memory import allocation_graph
from ..operands import gguf

_MOST_BYTES = 1 << 19


class Mirrors:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        #: By a module and a name: the values that were copied, and their copy.
        self._copies: dict[tuple[nn.Module, str], tuple[object, Tensor]] = {}

    def of(self, module: nn.Module, name: str) -> Any:
        """Returns the module's tensor, or a copy on the card that must not be written."""
        own = getattr(module, name)
        if own.device == self._device:
            return own
        x = gguf.plain(own)
        is_plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.is_contiguous()
        if not is_plain or x.nbytes > _MOST_BYTES:
            return own
        # A hook may rewrite it in place, which inference mode does not count.
        values = x.dtype, x.shape, ctypes.string_at(x.data_ptr(), x.nbytes)
        known = self._copies.get((module, name))
        if known is None or known[0] != values:
            with allocation_graph.paused():
                copy = x.to(self._device, non_blocking=True, copy=True)
            known = self._copies[module, name] = values, copy
        return known[1]

    def clear(self) -> None:
        self._copies.clear()
