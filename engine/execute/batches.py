"""Runs a large batch as several runs of one short plan, since planning takes time for each clip."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels_native.frame_io import ValueMap
from ...kernels_native.util import ceil_div
from ..plan import Plan
from .feed import Feed
from .pinned import UNLIMITED, Pinning
from .runner import Destination, run
from .weights import Weights

# Each run packs the filters again, which this many clips make up for.
_MOST_CLIPS = 12


def group_size(clips: int) -> int:
    """The clips to plan for."""
    return ceil_div(clips, ceil_div(clips, _MOST_CLIPS))


def run_in_groups(
    plan: Plan,
    weights: Weights,
    device: torch.device,
    clips: Tensor | Feed,
    destination: Destination,
    input_values: ValueMap,
    on_progress: Callable[[float], None],
    *,
    pinning: Pinning = UNLIMITED,
) -> bool:
    """As ``run``. The last group may go over some clips again, but does not deliver them."""
    total, size = len(clips), plan.clips

    def run_group(done: int) -> bool:
        start = min(done, total - size)

        def consume(clip: int, frames: range, rows: range, block: Tensor) -> None:
            if start + clip >= done:
                destination.consume(start + clip, frames, rows, block)

        def report(share: float) -> None:
            on_progress((done + share * min(size, total - done)) / total)

        group, renumbered = clips[start : start + size], destination._replace(consume=consume)
        return run(plan, weights, device, group, renumbered, input_values, report, pinning=pinning)

    finite = [run_group(done) for done in range(0, total, size)]
    return all(finite)
