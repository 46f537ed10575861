"""Finds the fastest plan that fits a VRAM budget."""

from __future__ import annotations

from functools import lru_cache

from . import steps
from .arena import DoesNotFit
from .plan import Call, Draft, Plan, draft, lowest_size
from .schedule import Cuts

# A rough machine, in multiply-adds: only the ranking of plans depends on it. It is a fast card on
# an ordinary bus, where moving memory hurts most.
_COST_OF_A_BYTE_FETCHED = 12_000
_COST_OF_A_STEP = 4e9
_TILE_ROWS = 8

_BAND_ROWS = (96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 2)
# Frames at the lowest rate. Longer segments move the temporal halos to the host less often, but
# keep more carried rows there, and make a streamed result wait.
_SEGMENT = 32
# Candidates are compared on a clip of this many frames at the lowest rate.
_SAMPLE_FRAMES = 9


class BudgetTooSmall(ValueError):
    def __init__(self, budget: int, floor: int) -> None:
        super().__init__(f"{budget} bytes of VRAM are too few; the least is {floor}")
        self.budget, self.floor = budget, floor


def cost(plan: Plan) -> float:
    """A plan's time, in arbitrary units."""
    total = _COST_OF_A_STEP * len(plan.steps)
    for step in plan.steps:
        for job in step.jobs if isinstance(step, steps.Convolve) else ():
            rows, width, channels = next(view for view in job.outputs if view).shape
            depth = job.shape.slices * job.shape.kernel[1] * job.shape.kernel[2]
            total += (rows + _TILE_ROWS / 2) * width * channels * job.shape.in_channels * depth
    return total + _COST_OF_A_BYTE_FETCHED * plan.placement.fetched_bytes


@lru_cache(maxsize=8)
def fit(call: Call, budget: int | None) -> Plan:
    """Raises BudgetTooSmall, naming the least that would do."""
    whole = _whole(call)
    if budget is None or whole.bytes <= budget:
        return whole

    sample, ranked = _shortened(call), []
    floors = []
    for cuts in _candidates(call):
        if ranked and cuts.step < ranked[0][1].step:
            break
        trial = draft(sample, cuts)
        floors.append(_floor(trial))
        if floors[-1] > budget:
            continue
        plan = trial.finish(budget)
        ranked.append((cost(plan), cuts))
        # Thinner bands only add overhead once nothing moves, or once cost has begun to rise.
        if not plan.placement.fetched_bytes or ranked[-1][0] > 1.1 * min(ranked)[0]:
            break
    for _, cuts in sorted(ranked):
        try:
            return draft(call, cuts).finish(budget)
        except DoesNotFit:
            continue
    raise BudgetTooSmall(budget, min(floors))


@lru_cache(maxsize=8)
def _whole(call: Call) -> Plan:
    return draft(call, Cuts()).finish(None)


def _floor(trial: Draft) -> int:
    return trial.uses.floor + trial.outside.bytes


def _candidates(call: Call) -> list[Cuts]:
    """Fastest first. One frame a step gives up Winograd, and is the last resort."""
    height = lowest_size(call.program, call.size).height
    rows = [0, *(count for count in _BAND_ROWS if count < height)]
    return [Cuts(step, count, _SEGMENT) for step in (4, 1) for count in rows]


def _shortened(call: Call) -> Call:
    lowest = lowest_size(call.program, call.size).frames
    if lowest <= _SAMPLE_FRAMES:
        return call._replace(clips=1)
    rate = (call.size.frames - 1) // (lowest - 1)
    return call._replace(size=call.size._replace(frames=1 + rate * (_SAMPLE_FRAMES - 1)), clips=1)
