"""Counts the engine's pinned memory against ComfyUI's limit, in ComfyUI's own counter."""

from __future__ import annotations

import threading

import comfy.model_management as management

from ...engine.execute import Pinning
from ...kernels_native.log import warn_once


class _ComfyPinning:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    def reserve(self, size: int) -> bool:
        # So it is under --disable-pinned-memory.
        if management.MAX_PINNED_MEMORY <= 0:
            return False
        with self._lock:
            # Idle models' weights are unpinned to make room. Those in use may be in flight.
            management.ensure_pin_registerable(size, evict_active=False)
            if management.TOTAL_PINNED_MEMORY + size <= management.MAX_PINNED_MEMORY:
                management.TOTAL_PINNED_MEMORY += size
                return True
        warn_once("ComfyUI's limit on pinned memory is reached, so some copies to RAM are slower")
        return False

    def release(self, size: int) -> None:
        with self._lock:
            management.TOTAL_PINNED_MEMORY = max(management.TOTAL_PINNED_MEMORY - size, 0)


COMFY_PINNING: Pinning = _ComfyPinning()
