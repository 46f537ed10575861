"""Host memory that the GPU can copy to and from while it computes, and that is given back."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ..kernels_native._frames import ceil_div, round_up
from ..kernels_native._select import announce

_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
# Closer than a page, so that torch finds a slab worth sharing among its threads.
_TOUCH_STRIDE = 256


class HostMemory:
    """Torch's own pinned allocator rounds up to a power of two and never frees, so this pins an
    ordinary allocation. Where the driver refuses, the memory stays pageable and is only slower.

    Pinning takes about 70 ms a GiB, so a thread does it, slab by slab, while the GPU works.
    """

    def __init__(self, size: int, device: torch.device, slabs: int = 1) -> None:
        pages = mmap.mmap(-1, size, **_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
        self._slab_bytes = round_up(ceil_div(size, slabs), mmap.ALLOCATIONGRANULARITY)
        self._pinned: list[int] = []
        self._worker = ThreadPoolExecutor(1, "halo-pinning")
        starts = range(0, size, self._slab_bytes) if device.type == "cuda" else ()
        self._jobs: dict[int, Future[None]] = {
            start: self._worker.submit(self._pin, start, device) for start in starts
        }

    def _pin(self, start: int, device: torch.device) -> None:
        with torch.inference_mode(), torch.cuda.device(device):
            slab = self.bytes[start : start + self._slab_bytes]
            # Torch touches the pages on all cores; the driver would on one, and hold up launches.
            slab[::_TOUCH_STRIDE].zero_()
            if int(torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), len(slab), 0)):
                announce("host memory could not be pinned, so copies to and from it are slower")
            else:
                self._pinned.append(slab.data_ptr())

    def pieces(self, start: int, size: int) -> Iterator[tuple[int, int]]:
        """A range as the (start, size) pieces that one copy may take, each once it can be used."""
        stop = start + size
        for slab in range(start - start % self._slab_bytes, stop, self._slab_bytes):
            if job := self._jobs.pop(slab, None):
                job.result()
            first = max(start, slab)
            yield first, min(stop, slab + self._slab_bytes) - first

    def whole(self) -> torch.Tensor:
        """All of a single slab, once it can be used."""
        ((_, size),) = self.pieces(0, len(self.bytes))
        return self.bytes[:size]

    def close(self) -> None:
        """No copy may be in flight."""
        self._worker.shutdown(cancel_futures=True)
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop())
        self._jobs, self.bytes = {}, torch.empty(0, dtype=torch.uint8, device="cpu")
