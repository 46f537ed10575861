"""Host memory that the GPU can copy to and from while it computes, and that is given back."""

from __future__ import annotations

import contextlib
import mmap

import torch

from ..kernels_native._select import announce


class HostMemory:
    """Torch's own pinned allocator rounds up to a power of two and never frees, so this pins an
    ordinary allocation. Where the driver refuses, the memory stays pageable and is only slower."""

    def __init__(self, size: int, pin: bool) -> None:
        pages = mmap.mmap(-1, size, **_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
        self._pinned = False
        if pin:
            # Torch touches the pages on all cores; the driver would on one.
            self.bytes[:: mmap.PAGESIZE].zero_()
            self._pinned = not int(
                torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), size, 0)
            )
            if not self._pinned:
                _clear_cuda_error()
                announce("host memory could not be pinned, so copies to and from it are slower")

    def close(self) -> None:
        """No copy may be in flight."""
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr())
        self._pinned, self.bytes = False, torch.empty(0, dtype=torch.uint8, device="cpu")


_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


def _clear_cuda_error() -> None:
    """The runtime reports a failed call once more, at torch's next launch."""
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda").add_(1)
