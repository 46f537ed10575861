"""Times two ways to do the same work, once on the user's card."""

from __future__ import annotations

import time
from collections.abc import Callable
from importlib import metadata

import torch

from ...kernels_native import settings
from ...kernels_native.dispatch import best_seconds
from ...kernels_native.runtime import disk_cache
from ..memory import is_out_of_memory

#: A ratio within this of 1 is a tie.
MARGIN = 1.05
#: What takes longer to launch is waiting for something else, such as weights.
_LAUNCH_SECONDS = 0.1

_ratios: dict[tuple[object, ...], float] = {}


def is_timed(device: torch.device) -> bool:
    """Whether Halo is timed against stock. A back end that the user names is taken as it is."""
    return device.type == "cuda" and not settings.backend()


def _ratio(
    first: Callable[[], object], second: Callable[[], object], device: torch.device
) -> float:
    # In turns, since the card's clock rises under the first load.
    seconds = [best_seconds(work, device) for work in (first, second) * 3]
    return min(seconds[::2]) / min(seconds[1::2])


def _is_cpu_bound(work: Callable[[], object], device: torch.device) -> bool:
    """Whether the card is done about as soon as the work has been launched."""
    for _ in range(2):  # the second run may be recorded
        work()
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    work()
    launched = time.perf_counter() - start
    torch.cuda.synchronize(device)
    return time.perf_counter() - start < min(1.25 * launched, _LAUNCH_SECONDS)


def time_ratio(
    question: tuple[object, ...],
    device: torch.device,
    first: Callable[[], object],
    second: Callable[[], object],
    if_cpu_bound: bool = False,
) -> float:
    """The first's time over the second's. ``question`` names all that it depends on but the card,
    torch and comfy-kitchen. Where nothing can be timed, it is 1. With ``if_cpu_bound`` it is 0
    where the first keeps the card busy, and the second is then never run."""
    if (ratio := _ratios.get((device, *question))) is not None:
        return ratio
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return 1
    libraries = torch.__version__, metadata.version("comfy-kitchen")
    key = f"race/{torch.cuda.get_device_name(device)}/{libraries}/{question}"
    with disk_cache.lock(key):
        if (ratio := disk_cache.recall(key)) is None:
            try:
                is_moot = if_cpu_bound and not _is_cpu_bound(first, device)
                ratio = 0 if is_moot else _ratio(first, second, device)
            except Exception as error:
                if is_out_of_memory(error):
                    return 1
                raise
            disk_cache.remember(key, ratio)
    return _ratios.setdefault((device, *question), ratio)
