"""Keeps a little pinned memory between runs, since pinning takes longer than a small run does."""

from __future__ import annotations

import threading

import torch

from ...kernels_native.util import round_up
from .pinned import PinnedMemory, Pinning

_MOST_BYTES = 384 << 20
# So that nearby sizes share their memory. It is a whole number of pages.
_GRAIN = 1 << 20

_lock = threading.Lock()
#: The least recently used first. They still count against their accounts.
_idle: list[PinnedMemory] = []


def borrow(slab_bytes: int, slabs: int, device: torch.device, pinning: Pinning) -> PinnedMemory:
    """At least so many slabs, of at least this size."""
    with _lock:
        suitable = [
            memory
            for memory in _idle
            if memory.pinning is pinning
            and memory.slab_bytes >= slab_bytes
            and len(memory.bytes) >= slabs * memory.slab_bytes
        ]
        if suitable:
            smallest = min(suitable, key=lambda memory: len(memory.bytes))
            _idle.remove(smallest)
            return smallest
    return PinnedMemory(slabs * round_up(slab_bytes, _GRAIN), device, slabs, pinning)


def give_back(memory: PinnedMemory) -> None:
    """No copy may be in flight."""
    if len(memory.bytes) > _MOST_BYTES // 2 or not memory.is_wholly_pinned():
        memory.close()
        return
    with _lock:
        _idle.append(memory)
        while sum(len(each.bytes) for each in _idle) > _MOST_BYTES:
            _idle.pop(0).close()


def clear() -> None:
    with _lock:
        while _idle:
            _idle.pop().close()
