"""Estimates a plan's time, so that two plans can be ranked."""

from __future__ import annotations

from ..interrupts import polled
from ..ir import Convolve, Step, first_view
from .plan import Plan

# A rough machine, in multiply-adds: only the ranking of plans depends on it. It is fitted to an
# H100, a fast card on an ordinary bus, where moving memory hurts most.
_COST_OF_A_BYTE_FETCHED = 10_000
_COST_OF_A_STEP = 1e9
# Of compute and transfers, the share of the shorter that the longer does not hide.
_UNHIDDEN_SHARE = 0.25
# A band's last tile is, on average, half empty.
_TILE_ROWS = 8


def cost(plan: Plan) -> float:
    """In multiply-adds. Convolutions are all the compute that is counted; any other step costs only
    its launch. Fetches overlap the compute, so the longer of the two sets the time."""
    compute = fetched = 0.0
    for part, times in plan.parts:
        for index in polled(part):
            compute += times * _compute(plan.steps[index])
            fetched += times * sum(buffer.bytes for buffer in plan.placement.moves[index].fetches)
    shorter, longer = sorted((compute, _COST_OF_A_BYTE_FETCHED * fetched))
    return longer + _UNHIDDEN_SHARE * shorter


def _compute(step: Step) -> float:
    total = _COST_OF_A_STEP
    for job in step.jobs if isinstance(step, Convolve) else ():
        rows, width, channels = first_view(job.outputs).shape
        shape = job.config.shape
        taps = shape.input_tile * shape.kernel[1] * shape.kernel[2]
        total += (rows + _TILE_ROWS / 2) * width * channels * shape.in_channels * taps
    return total
