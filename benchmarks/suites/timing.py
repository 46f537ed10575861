"""How the benchmark takes its measurements."""

import contextlib
import gc
import os
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

GIB = 2**30


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a back end. cuDNN gets to autotune, so that it is the strongest baseline."""
    tuned = torch.backends.cudnn.flags(enabled=True, benchmark=name == "cudnn")
    with mock.patch.dict(os.environ, HALO_BACKEND=name), tuned:
        yield


def backends() -> tuple[str, ...]:
    """Returns those that this card can run, the fastest first."""
    return ("wgmma", "mma") if torch.cuda.get_device_capability() == (9, 0) else ("mma",)


def empty_card() -> None:
    import comfy.model_management

    comfy.model_management.unload_all_models()
    gc.collect()
    comfy.model_management.soft_empty_cache()


@contextlib.contextmanager
def leaving_free(gib: float) -> Iterator[None]:
    """This process takes the rest of the card, if there is one."""
    held = []
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        surplus = max(torch.cuda.mem_get_info()[0] - int(gib * GIB), 0)
        held.append(torch.empty(surplus, dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        held.clear()
        torch.cuda.empty_cache()


def row_or_error(measure: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """Lets a suite go on after one of its cases has failed."""
    try:
        return measure(*arguments)
    except Exception:
        traceback.print_exc()
        return {"case": str(arguments), "error": traceback.format_exc(0).strip()}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def whole_call(work: Callable[[], torch.Tensor], repeats: int) -> tuple[dict[str, Any], Any]:
    """The first call, then the median of `repeats` more and their peak beyond what was held."""
    first, result = timed(work)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    times = []
    for _ in range(repeats):
        del result
        seconds, result = timed(work)
        times.append(seconds)
    figures = {
        "seconds": round(statistics.median(times), 4),
        "all_seconds": [round(seconds, 4) for seconds in times],
        "first_call_seconds": round(first, 3),
        "peak_gib": round((torch.cuda.max_memory_allocated() - allocated) / GIB, 3),
    }
    return figures, result


def kernel_seconds(work: Callable[[], object], repeats: int = 20) -> float:
    """The median GPU time of work that is queued back to back, once the card is under load."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(repeats):
        work()
    for event in events:
        event.record()
        work()
    torch.cuda.synchronize()
    times = [events[index].elapsed_time(events[index + 1]) for index in range(repeats)]
    return float(statistics.median(times)) / 1000


def kernel_table(profile: Any, rows: int) -> dict[str, float]:
    """GPU milliseconds by kernel, largest first. Copies overlap the rest, and are left out."""
    spent: Counter[str] = Counter()
    for event in profile.key_averages():
        if not event.key.startswith("Memcpy"):
            spent[event.key[:60]] += event.device_time_total
    table = {name: total / 1000 for name, total in spent.most_common(rows)}
    return table | {"other kernels": spent.total() / 1000 - sum(table.values())}
