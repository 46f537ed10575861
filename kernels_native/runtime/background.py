"""Fills the kernel cache while other work runs. It uses no VRAM and no CUDA context."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Collection

from ..catalog import VARIANTS
from ..log import log
from . import loader, nvrtc

#: Each takes over 100 MiB of RAM, at a time when ComfyUI is loading weights.
_MAX_THREADS = 4

_lock = threading.Lock()
#: By card. Each is started once in a process.
_workers: dict[int, list[threading.Thread]] = {}


def compile_ahead(names: Collection[str], device_index: int) -> None:
    """Starts on those of ``names`` that the cache lacks, with half of the cores."""
    with _lock:
        if device_index in _workers:
            return
        pending = deque(name for name in loader.uncompiled(device_index) if name in names)
        count = min(len(pending), max((os.cpu_count() or 1) // 2, 1), _MAX_THREADS)
        if pending:
            log.info("Halo: compiling %d kernel(s) in the background.", len(pending))
        _workers[device_index] = [
            threading.Thread(target=_work, args=(pending, device_index), name="halo-nvrtc")
            for _ in range(count)
        ]
        for worker in _workers[device_index]:
            worker.start()


def is_compiling(device_index: int) -> bool:
    return any(worker.is_alive() for worker in _workers.get(device_index, ()))


def _work(pending: deque[str], device_index: int) -> None:
    # Not a daemon: NVRTC may crash if it is unloaded mid-compile. An exit waits for one kernel.
    choices = loader.choices(device_index)
    while threading.main_thread().is_alive():
        loader.wait_for_loads(device_index)  # a call that waits for its kernels gets the cores
        try:
            name = pending.popleft()
        except IndexError:
            return
        # The call that needs this kernel meets the same error, and reports it.
        with contextlib.suppress(nvrtc.NvrtcError, MemoryError):
            loader.compiler().image(VARIANTS[name], choices[name].architecture)
