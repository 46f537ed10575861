"""Times work on a card that may have other work too.

A timing waits until this process's default stream, where ComfyUI samples, is idle. Other programs
cannot be seen, only felt: their turns on the card make timings differ, so those are repeated.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

_RUNS = 3
_MOST_BATCHES = 3
_MOST_ROUNDS = 6
#: Two timings agree if their ratio is within this.
_AGREEMENT = 1.05
#: A sampler that is bound by the CPU leaves gaps, so one look at the stream is not enough.
_QUIET_LOOKS, _MOST_LOOKS = 3, 500
_SECONDS_BETWEEN_LOOKS = 0.002
#: About two milliseconds.
_HEAD_START_CYCLES = 1 << 22

#: Two timings at once would share a card, or the CPU that launches their kernels. A contender may
#: have a timing of its own.
_racing = threading.RLock()


class Race(NamedTuple):
    #: Each contender's best.
    seconds: list[float]
    #: Whether each came close to its best a second time.
    agrees: bool


def _is_busy(device: torch.device) -> bool:
    """Work on the timing's own stream does not count: it is over before the timing starts."""
    default = torch.cuda.default_stream(device)
    return default != torch.cuda.current_stream(device) and not default.query()


def _wait_for_quiet(device: torch.device) -> bool:
    """False if the card is still busy after about a second."""
    if torch.cuda.default_stream(device) == torch.cuda.current_stream(device):
        return True
    quiet = 0
    for _ in range(_MOST_LOOKS):
        quiet = 0 if _is_busy(device) else quiet + 1
        if quiet == _QUIET_LOOKS:
            return True
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return False


def _agree(seconds: Sequence[float]) -> bool:
    """Whether the two best do. Other work only ever adds time."""
    return len(seconds) > 1 and sorted(seconds)[1] <= _AGREEMENT * min(seconds)


def best_seconds(
    work: Callable[[], object], device: torch.device, kernels_only: bool = False
) -> float:
    """Returns the best of a few runs, and of more if no two agree. With ``kernels_only``, the card
    waits for all to be launched, so that work too short to hide its Python is timed without it."""
    seconds: list[float] = []
    with torch.cuda.device(device):
        while len(seconds) < _RUNS * _MOST_BATCHES and not _agree(seconds):
            # Nothing waits between runs, so the time that Python takes to launch one is hidden.
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(_RUNS + 1)]
            if kernels_only:
                torch.cuda._sleep(_HEAD_START_CYCLES)
            for mark in marks:
                work()
                mark.record()
            marks[-1].synchronize()
            seconds += (a.elapsed_time(b) / 1000 for a, b in itertools.pairwise(marks))
    return min(seconds)


def race(timings: Sequence[Callable[[], float]], device: torch.device) -> Race | None:
    """Takes the timings in turns, since a card's clock moves under load, until each repeats itself.
    None if the card is not quiet for that long."""
    taken: list[list[float]] = [[] for _ in timings]
    for _ in range(_MOST_ROUNDS):
        if not _wait_for_quiet(device):
            return None
        with _racing:
            seconds = [timing() for timing in timings]
        if _is_busy(device):
            continue
        for own, latest in zip(taken, seconds, strict=True):
            own.append(latest)
        if all(map(_agree, taken)):
            break
    return Race([*map(min, taken)], all(map(_agree, taken))) if taken[0] else None
