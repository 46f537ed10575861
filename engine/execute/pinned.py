"""Host memory that the GPU can copy to and from while it computes, and that is given back."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from ...kernels_native.log import warn_once
from ...kernels_native.util import ceil_div, round_up

_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
# Closer than a page, so that torch finds a slab worth sharing among its threads.
_TOUCH_STRIDE = 256


class Pinning(Protocol):
    """The account of the process's pinned memory. It is called on the thread that runs the plan."""

    def reserve(self, size: int) -> bool:
        """Whether ``size`` more bytes may be pinned. If so, they count until they are released."""

    def release(self, size: int) -> None: ...


class _Unlimited:
    def reserve(self, size: int) -> bool:
        return True

    def release(self, size: int) -> None:
        pass


UNLIMITED: Pinning = _Unlimited()


class PinnedMemory:
    """Torch's own pinned allocator rounds up to a power of two and never frees, so this pins an
    ordinary allocation. What ``pinning`` or the driver refuses stays pageable, and is only slower.

    Pinning takes about 70 ms a GiB, so a thread does it, slab by slab, while the GPU works.
    """

    def __init__(
        self, size: int, device: torch.device, slabs: int = 1, pinning: Pinning = UNLIMITED
    ) -> None:
        pages = mmap.mmap(-1, size, **_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        with torch.inference_mode(False):  # a later run may be outside it
            self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
        self._device, self.pinning, self._reserved = device, pinning, 0
        self.slab_bytes = whole_pages(ceil_div(size, slabs))
        self._pinned: list[int] = []
        self._jobs: dict[int, Future[None]] = {}
        self._worker = ThreadPoolExecutor(1, "halo-pinning")
        try:
            for start in range(0, size, self.slab_bytes) if device.type == "cuda" else ():
                slab = self.bytes[start : start + self.slab_bytes]
                if not pinning.reserve(len(slab)):
                    break
                self._reserved += len(slab)
                self._jobs[start] = self._worker.submit(self._pin, slab)
        except BaseException:
            self.close()
            raise

    def _pin(self, slab: Tensor) -> None:
        with torch.inference_mode(), torch.cuda.device(self._device):
            # Torch touches the pages on all cores; the driver would on one, and hold up launches.
            slab[::_TOUCH_STRIDE].zero_()
            if _register(slab.data_ptr(), len(slab), self._device):
                self._pinned.append(slab.data_ptr())
            else:
                warn_once("host memory could not be pinned, so copies to and from it are slower")

    def pieces(self, start: int, size: int) -> Iterator[tuple[int, int]]:
        """A range as the (start, size) pieces that one copy may take, each once it can be used."""
        stop = start + size
        for slab in range(start - start % self.slab_bytes, stop, self.slab_bytes):
            if job := self._jobs.pop(slab, None):
                job.result()
            first = max(start, slab)
            yield first, min(stop, slab + self.slab_bytes) - first

    def slab(self, index: int) -> Tensor:
        """One slab, once it can be used."""
        ((start, size),) = self.pieces(index * self.slab_bytes, self.slab_bytes)
        return self.bytes[start : start + size]

    def whole(self) -> Tensor:
        """All of a memory that has a single slab."""
        return self.slab(0)

    def is_wholly_pinned(self) -> bool:
        """Waits for the pinning to finish."""
        self._worker.shutdown()
        return len(self._pinned) == ceil_div(len(self.bytes), self.slab_bytes)

    def close(self) -> None:
        """No copy may be in flight."""
        try:
            self._worker.shutdown(cancel_futures=True)
            while self._pinned:
                if int(torch.cuda.cudart().cudaHostUnregister(self._pinned.pop())):
                    _clear_last_error(self._device)
        finally:
            self.pinning.release(self._reserved)
            self._reserved, self._jobs = 0, {}
            self.bytes = torch.empty(0, dtype=torch.uint8, device="cpu")


def whole_pages(size: int) -> int:
    """Slabs are pinned one by one, so no two may share a page."""
    return round_up(size, mmap.ALLOCATIONGRANULARITY)


def _register(address: int, size: int, device: torch.device) -> bool:
    refused = int(torch.cuda.cudart().cudaHostRegister(address, size, 0))
    if refused:
        _clear_last_error(device)
    return not refused


def _clear_last_error(device: torch.device) -> None:
    """The runtime keeps a failed call's error for this thread, and torch would raise it from the
    next kernel launch. Torch has no binding for cudaGetLastError, so a launch is spent on it."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
