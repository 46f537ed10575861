"""A card that runs the product's kernels on the CPU. It knows nothing of the product's modules."""

import ctypes
import functools
import subprocess
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

import torch

from . import build

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


class KernelFault(AssertionError):
    """What a card would refuse, hang on or get wrong. The product never catches this."""


class _Kernel(ctypes.Structure):
    _fields_ = (("run", c_void_p), ("params_bytes", c_uint32), ("max_threads", c_uint32))


@functools.cache
def _runtime() -> ctypes.PyDLL:
    # A PyDLL keeps the GIL, which is the lock on the runtime's globals.
    library = ctypes.PyDLL(str(build.runtime()))
    library.emu_add_tensor.argtypes = c_uint64, c_uint64
    library.emu_remove_tensor.argtypes = (c_uint64,)
    library.emu_launch.restype = c_char_p
    library.emu_launch.argtypes = (
        *(POINTER(_Kernel), POINTER(c_uint32), c_uint32, c_uint32, c_uint32),
        *(c_char_p, POINTER(c_uint64)),
    )
    return library


@functools.cache
def _kernel(library: Path) -> _Kernel:
    return _Kernel.in_dll(ctypes.CDLL(str(library)), "emu_kernel")


_exposed: dict[int, weakref.ref] = {}


def expose(storage: torch.UntypedStorage) -> None:
    """Lets kernels touch exactly this storage's bytes, for as long as it lives."""
    address = storage.data_ptr()
    if not address or (address in _exposed and _exposed[address]() is storage):
        return

    def forget(_):
        del _exposed[address]
        _runtime().emu_remove_tensor(address)

    _exposed[address] = weakref.ref(storage, forget)
    _runtime().emu_add_tensor(address, storage.nbytes())


@dataclass
class EmulatedCard:
    #: The folder of device code.
    headers: Path
    capability: int = 89
    shared_bytes: int = 99 * 1024
    multiprocessors: int = 1
    #: The names of the variants launched so far, in order.
    launched: list[str] = field(default_factory=list)
    #: What the product gave the driver to load, by variant. It is not what runs.
    images: dict[str, bytes] = field(default_factory=dict)
    #: Moves only when a test moves it, or by ``milliseconds_for`` each launch.
    clock: float = 0.0
    milliseconds_for: Callable[[str], float] = lambda name: 1.0

    @property
    def name(self) -> str:
        return f"Emulated sm_{self.capability}"

    def event(self, **options) -> "_Event":
        return _Event(self)

    def launch(self, variant, grid, threads: int, shared_bytes: int, params: bytes) -> None:
        """Runs a kernel to its end. It is compiled on its first launch."""
        library = build.kernel(variant, self.headers, self.capability)
        kernel = _kernel(library)
        for wrong, what in (
            (len(params) != kernel.params_bytes, f"{len(params)} bytes of parameters"),
            (not 0 < threads <= kernel.max_threads, f"{threads} threads"),
            (shared_bytes > self.shared_bytes, f"{shared_bytes} bytes of shared memory"),
            (not all(0 < n <= most for n, most in zip(grid, _GRID_LIMITS, strict=True)), grid),
        ):
            if wrong:
                raise KernelFault(f"{variant.name} cannot be launched with {what}")
        self.launched.append(variant.name)
        self.clock += self.milliseconds_for(variant.name)
        place, sizes = c_uint64(), (threads, shared_bytes, self.shared_bytes)
        if fault := _runtime().emu_launch(
            kernel, (c_uint32 * 3)(*grid), *sizes, params, byref(place)
        ):
            command = ["addr2line", "--inlines", "--basenames", "-e", library, hex(place.value)]
            lines = subprocess.run(command, capture_output=True, text=True).stdout
            raise KernelFault(f"{variant.name}: {fault.decode()}, near\n{lines}")


@dataclass
class _Event:
    card: EmulatedCard
    time: float | None = None

    def record(self) -> None:
        self.time = self.card.clock

    def synchronize(self) -> None:
        assert self.time is not None, "the event was never recorded"

    def elapsed_time(self, later: "_Event") -> float:
        return later.time - self.time
