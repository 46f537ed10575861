"""Times ways to do the same work on the user's card, once, and remembers the timings.

Stored timings name the pack's source, the card, its driver, torch and cuDNN, so none outlives what
it timed. Timings that never agreed with each other last only until the process exits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from functools import partial

import torch

from ..runtime import disk_cache, index_of, loader, recording
from . import stopwatch

#: For each contender, a function that times it once and returns the seconds.
Timings = Mapping[str, Callable[[], float]]
Seconds = dict[str, float]

_known: dict[Hashable, Seconds] = {}
#: These were timed while cuDNN was refused a workspace. torch keeps the slower algorithm that it
#: then took until the process exits, so no later timing of them is stored.
_starved: set[Hashable] = set()


def _refusals(device: torch.device) -> int:
    """Counts how often torch's allocator has run out, whether or not the error reached Python."""
    return int(torch.cuda.memory_stats(device).get("num_ooms", 0))


def _machine(index: int) -> str:
    cudnn = None
    with contextlib.suppress(RuntimeError):  # raised when it is not the one torch was built with
        cudnn = torch.backends.cudnn.version()
    try:
        return f"{loader.identity((), index)}/cuDNN {cudnn}"
    except loader.KernelUnavailable:
        return f"{torch.cuda.get_device_name(index)}/{torch.__version__}/cuDNN {cudnn}"


def measure(
    key: Hashable,
    prepare: Callable[[], Timings | None],
    device: torch.device,
    *,
    version: str | Callable[[], str] = "",
) -> Seconds | None:
    """Returns each contender's best time, and calls ``prepare`` only if that is not yet known.

    The ``repr`` of ``key`` names the work, and ``version`` any other code that takes part; it is
    read once in a process. The result is None if ``prepare`` gives None or the card stays busy. An
    error in a timing is raised, and the timing is taken again the next time.
    """
    index = index_of(device)
    if (question := (index, key)) in _known:
        return _known[question]
    name = f"timings/{_machine(index)}/{version() if callable(version) else version}/{key!r}"
    with disk_cache.lock(name):
        if question in _known:
            return _known[question]
        if (stored := disk_cache.recall(name)) is not None:
            return _known.setdefault(question, stored)
        if (timings := prepare()) is None:
            return None
        if not timings:
            return _known.setdefault(question, {})
        refusals = _refusals(device)
        if (race := stopwatch.race([*timings.values()], device)) is None:
            return None
        seconds = dict(zip(timings, race.seconds, strict=True))
        if _refusals(device) != refusals:
            _starved.add(question)
            return seconds
        if race.agrees and question not in _starved:
            disk_cache.remember(name, seconds)
        return _known.setdefault(question, seconds)


def ranked(seconds: Seconds, margin: float) -> list[str]:
    """Returns the contenders, fastest first. To pass the first, another must take less than
    ``margin`` of its time."""
    first = next(iter(seconds), None)
    return sorted(seconds, key=lambda name: seconds[name] * (margin if name == first else 1))


def choose(
    key: Hashable,
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    *,
    margin: float = 0.97,
    version: str = "",
    kernels_only: bool = False,
) -> str:
    """Returns the name of the fastest contender, as ``measure`` and ``ranked`` find it.

    Each contender does the work on the current stream, and must bear being run many times. The
    first is returned where nothing can be timed: off a GPU, and while launches are recorded.
    ``kernels_only`` leaves out the time to launch, for work that will be replayed.
    """

    def prepare() -> Timings | None:
        if recording.tape is not None or torch.cuda.is_current_stream_capturing():
            return None
        for work in contenders.values():  # which may compile, or take timings of its own
            work()
        return {
            name: partial(stopwatch.best_seconds, work, device, kernels_only)
            for name, work in contenders.items()
        }

    seconds = None
    if device.type == "cuda" and len(contenders) > 1:
        seconds = measure((key, *contenders), prepare, device, version=version)
    return ranked(seconds, margin)[0] if seconds else next(iter(contenders))
