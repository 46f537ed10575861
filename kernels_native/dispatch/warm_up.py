"""Does a VAE's one-time work while other work runs: compiling, self-tests and timings.

Whatever is left undone, or fails here, is done by the call that needs it.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial

import torch

from ..attention import ATTENTION
from ..conv import CONVOLUTION, tiles
from ..frame_io import FRAME_IO
from ..log import log
from ..norm import NORM
from ..runtime import background, driver, index_of
from . import autotune
from .backend import Backend
from .rates import measured_rates
from .selection import compile_ahead, select

_POLL_SECONDS, _RETRY_SECONDS = 0.05, 1
#: A card that has been busy or full for this long is left alone.
_MOST_SECONDS = 600

_lock = threading.Lock()
#: By card: the thread, which is started once in a process, and what tells it to stop.
_started: dict[int, tuple[threading.Thread, threading.Event]] = {}


def warm_up(device: torch.device, room: Callable[[], int]) -> None:
    """Returns at once. ``room`` gives the VRAM that a timing may take at that moment."""
    compile_ahead(device)
    if (probe := select(device).probe) is None:
        return
    with _lock:
        if probe.index not in _started:
            stop, card = threading.Event(), torch.device(device.type, probe.index)
            thread = threading.Thread(target=_run, args=(card, room, stop), name="halo-warm-up")
            _started[probe.index] = thread, stop
            thread.start()


def end_warm_up(device: torch.device) -> None:
    """Waits for the test or timing in progress, so that it shares no VRAM with what follows."""
    if found := _started.get(index_of(device)):
        thread, stop = found
        stop.set()
        thread.join()


def _run(device: torch.device, room: Callable[[], int], stop: threading.Event) -> None:
    deadline = time.monotonic() + _MOST_SECONDS

    def goes_on(after: float = 0) -> bool:
        is_wanted = not stop.wait(after) and threading.main_thread().is_alive()
        return is_wanted and time.monotonic() < deadline

    while background.is_compiling(device.index):
        if not goes_on(_POLL_SECONDS):
            return
    try:
        driver.ignore_others_captures()
        with torch.cuda.stream(torch.cuda.Stream(device)), torch.no_grad():
            pending = _tasks(select(device), device, room)
            while pending := [task for task in pending if goes_on() and task() is None]:
                goes_on(_RETRY_SECONDS)
    except Exception:
        log.debug("Halo: the warm-up stopped.", exc_info=True)


def _tasks(
    backend: Backend, device: torch.device, room: Callable[[], int]
) -> list[Callable[[], object]]:
    """Each gives None if it has to be tried again."""

    def if_native(timing: Callable[..., object]) -> object:
        return backend.select(CONVOLUTION).kernels.is_native and timing(device, room=room())

    timings = (
        partial(autotune.with_timed_tiles, backend, tiles.TIMED_LAYERS),
        autotune.fp16_accumulate_pays,
        measured_rates,
    )
    return [
        *(partial(backend.select, op) for op in (NORM, FRAME_IO, CONVOLUTION, ATTENTION)),
        *(partial(if_native, timing) for timing in timings),
    ]
