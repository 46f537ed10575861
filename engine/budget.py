"""Finds the fastest plan that fits a VRAM budget."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from ..kernels_native._frames import round_up
from . import steps
from .arena import Uses
from .collector import collector_paused
from .interrupts import interruptible, polled
from .overhead import overhead_of
from .plan import Call, Draft, Plan, draft
from .program import Attention, lowest_size, sizes
from .schedule import Cuts, outline
from .target import stored_channels

__all__ = ["BudgetTooSmall", "cost", "fit", "interruptible", "least_budget"]

# A rough machine, in multiply-adds: only the ranking of plans depends on it. It is fitted to an
# H100, a fast card on an ordinary bus, where moving memory hurts most.
_COST_OF_A_BYTE_FETCHED = 10_000
_COST_OF_A_STEP = 1e9
# Of compute and transfers, the share of the shorter that the longer does not hide.
_UNHIDDEN_SHARE = 0.25
_TILE_ROWS = 8

# At the lowest resolution. Multiples of 4 become whole tiles one level up.
_BAND_ROWS = (96, 64, 48, 40, 32, 24, 20, 16, 12, 8, 6, 4, 2)
# How much of the arena a band's live buffers may fill; the rest is lost between them.
_FILL = 0.85
# Bands taller than this lose little by being thinner, and then leave room for the rows handed over.
_THIN_ROWS, _TALL_FILL = 16, 0.62
# Where halos cannot stay anyway, this many steps' buffers should fit, so that fetches run ahead
# and some halos do stay.
_STEPS_IN_ARENA = 5
# Frames at the lowest rate. Longer segments move the temporal halos to the host less often, but
# keep more carried rows there, and make a streamed result wait.
_SEGMENT = 32
# A clip of this many frames at the lowest rate reaches its steady state.
_SAMPLE_FRAMES = 9
# And one of this many has a step as large as any.
_OUTLINE_FRAMES = 4
_LARGE_FRAME_BYTES = 128 << 20
# Two bands never need less than this share of one band's memory.
_HALVED_SHARE = 0.7


class BudgetTooSmall(ValueError):
    def __init__(self, budget: int, floor: int) -> None:
        super().__init__(f"{budget} bytes of VRAM are too few; the least is {floor}")
        self.budget, self.floor = budget, floor


def cost(plan: Plan) -> float:
    """A plan's time, in arbitrary units."""
    total = _COST_OF_A_STEP * len(plan.steps)
    for step in polled(plan.steps):
        for job in step.jobs if isinstance(step, steps.Convolve) else ():
            rows, width, channels = next(view for view in job.outputs if view).shape
            depth = job.shape.slices * job.shape.kernel[1] * job.shape.kernel[2]
            total += (rows + _TILE_ROWS / 2) * width * channels * job.shape.in_channels * depth
    shorter, longer = sorted((total, _COST_OF_A_BYTE_FETCHED * plan.placement.fetched_bytes))
    return longer + _UNHIDDEN_SHARE * shorter


@lru_cache(maxsize=8)
@collector_paused()
def fit(call: Call, budget: int | None) -> Plan:
    """Raises BudgetTooSmall, naming a budget that fits, as does any larger one."""
    sample = _sample(call)
    if budget is None:
        cuts = _roomy_cuts(sample)
        return (sample if (call, cuts) == sample[:2] else draft(call, cuts)).finish(None)
    # A long clip takes a while to draft, so where it may not fit, an outline is tried first.
    in_doubt = budget < _floor(sample) // 4 + _context_bytes(call)
    if in_doubt and budget < least_budget(call):
        raise BudgetTooSmall(budget, least_budget(call))
    if sample.uses.peak * _HALVED_SHARE <= budget:
        plan = fit(call, None)
        if plan.bytes + plan.outside.slack(budget) <= budget:
            return plan

    floor = 0
    for cuts in _candidates(call, sample, budget):
        if in_doubt and (floor := _outlined_floor(call, cuts)) > budget:
            continue
        drafted = draft(_for_step(call, cuts), cuts)
        if (floor := _floor(drafted)) <= budget:
            return drafted.finish(budget)
        if budget < least_budget(call):
            raise BudgetTooSmall(budget, least_budget(call))
        in_doubt = True
    raise BudgetTooSmall(budget, floor)


@collector_paused()
def least_budget(call: Call) -> int:
    """What the last of ``fit``'s candidates needs. It takes no longer for a long or tall clip."""
    thinnest = _BAND_ROWS[-1]
    rows = thinnest if thinnest < lowest_size(call.program, call.size).height else 0
    return _outlined_floor(call, Cuts(1, rows, _SEGMENT))


def _for_step(call: Call, cuts: Cuts) -> Call:
    """A Winograd tile cannot be longer than a step."""
    return call._replace(target=replace(call.target, winograd=min(call.target.winograd, cuts.step)))


@lru_cache(maxsize=256)
def _outlined_floor(call: Call, cuts: Cuts) -> int:
    program, size, _, target = _for_step(call, cuts)
    largest = outline(program, size, _shortened(call, _OUTLINE_FRAMES).size.frames, target, cuts)
    return Uses(largest).floor + overhead_of(program, size, target, largest).bytes


def _context_bytes(call: Call) -> int:
    """What an attention over the whole clip reads at once, which no tiling makes smaller."""
    program, found = call.program, sizes(call.program, call.size)
    values = (
        math.prod(found[stage.source]) * stored_channels(program, stage.source)
        for stage in (program.stages[index] for index in program.live)
        if isinstance(stage, Attention) and stage.whole_clip
    )
    return max(values, default=0) * call.target.dtype.itemsize


def _sample(call: Call) -> Draft:
    return _whole_draft(_shortened(call, _SAMPLE_FRAMES))


@lru_cache(maxsize=8)
def _whole_draft(call: Call) -> Draft:
    return draft(call, Cuts())


def _is_band_major(sample: Draft) -> bool:
    """Whether no norm holds every band back for its statistics."""
    return not any(isinstance(step, steps.Finish) for step in sample.uses.steps)


def _roomy_cuts(sample: Draft) -> Cuts:
    """Large frames go in two bands even with room to spare: launches that large lose nothing by
    it, and a step's working frames take half the memory."""
    lowest = lowest_size(sample.call.program, sample.call.size)
    largest = max(buffer.bytes for buffer in sample.uses.times)
    if lowest.frames > 1 and largest >= _LARGE_FRAME_BYTES and _is_band_major(sample):
        return Cuts(band_rows=round_up(2 * lowest.height // 3, 8))
    return Cuts()


def _floor(trial: Draft) -> int:
    return trial.uses.floor + trial.outside.bytes


def _candidates(call: Call, sample: Draft, budget: int) -> list[Cuts]:
    """The tallest bands that should run smoothly, then thinner ones; at last, shorter steps,
    which fall back on F(2,3) and then on direct convolution."""
    height = lowest_size(call.program, call.size).height
    room = budget - sample.outside.bytes
    if not _is_band_major(sample):
        share = tall_share = room / (_STEPS_IN_ARENA * sample.uses.floor)
    else:
        filters = sum(buffer.bytes for buffer in sample.uses.times if len(buffer.shape) == 1)
        # Half the filters belong to the lowest resolution, which is done before the bands start.
        frames = max(sample.uses.peak - filters, 1)
        share, tall_share = ((fill * room - filters / 2) / frames for fill in (_FILL, _TALL_FILL))
    tallest = max(min(share * height, _THIN_ROWS), tall_share * height, _BAND_ROWS[-1])
    rows = [n for n in _BAND_ROWS if n < height and n <= tallest]
    rows = [0, *rows] if share >= 1 or not rows else rows
    last_resorts = (Cuts(step, rows[-1], _SEGMENT) for step in (2, 1))
    return [*(Cuts(4, count, _SEGMENT) for count in rows), *last_resorts]


def _shortened(call: Call, frames: int) -> Call:
    """One clip, of at most ``frames`` at the lowest rate."""
    lowest = lowest_size(call.program, call.size).frames
    if lowest <= frames:
        return call._replace(clips=1)
    rate = (call.size.frames - 1) // (lowest - 1)
    return call._replace(size=call.size._replace(frames=1 + rate * (frames - 1)), clips=1)
