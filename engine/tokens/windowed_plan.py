"""Plans a windowed program: bands of rows, and for each a loop of turns along the clip.

A turn takes every stage as far as the next ``step`` output frames need, so a stage leads the one
after it by its window's reach. Each level's stream is one ring of frames, updated in place. Within
a turn an attention's halo is its keys and values. Between turns it is the frames that they are made
from, which take half the memory. A band also computes the rows that its windows reach.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from ...kernels_native.tokens import feed_forward_bytes
from ...kernels_native.util import ceil_div, round_up
from ...kernels_native.window import reach
from ..ir import Size, origin
from .halo_spill import SLOTS, home_bytes
from .memory import ALIGNMENT, Memory, aligned, staging_in, staging_out
from .plan import TokenPlan
from .programs import WindowedProgram
from .stages import Attention, FeedForward, Lift, Stage
from .target import TokenTarget

#: The output frames of a turn, and the frames of queries in one launch.
_STEPS = ((32, 8), (24, 4), (16, 4), (8, 4))
# Bands that repeat more work than this would be slower than ComfyUI's own code.
_MOST_COST = 2.2
# A windowed attention's multiply-adds take this many times as long as a GEMM's.
_ATTENTION_WEIGHT = 3
_LEAST_TILE_TOKENS = 256
# What it costs to spill the halos, whose transfers hide behind the compute.
_SPILL_COST = 1.05

#: For each level: a value before its first stage, and one after each stage.
Fronts = list[list[int]]
Rows = list[list[range]]


def window_of(stage: Stage) -> tuple[int, int, int]:
    return (isinstance(stage, Attention) and stage.window) or (1, 1, 1)


def aligned_rows(rows: range, side: int) -> range:
    return range(rows.start - rows.start % side, round_up(rows.stop, side))


def turns(program: WindowedProgram, size: Size, step: int) -> Iterator[tuple[Fronts, Fronts]]:
    """The frames that each stage has finished before a turn, and after it. A level's last entry
    is for what reads it: the head, or the next level."""
    grids = program.grids(size)
    before = [[0] * (len(level.stages) + 1) for level in program.levels]
    for stop in range(step, grids[-1].frames + step, step):
        after, front = [], min(stop, grids[-1].frames)
        for level, (length, _, _) in zip(program.levels[::-1], grids[::-1], strict=True):
            fronts = [front]
            for stage in reversed(level.stages):
                window = window_of(stage)[0]
                keys = reach(range(front - 1, front), length, window).stop
                # The last windows slide inward, past the halo that a further turn would have.
                fronts.append(length if keys == length else front)
                front = keys
            after.append(fronts[::-1])
            front = origin(front - 1, level.rate)[0] + 1
        yield before, after[::-1]
        before = after[::-1]


@lru_cache(maxsize=32)
def _timing(program: WindowedProgram, size: Size, step: int) -> tuple[list[int], Fronts]:
    """The frames of each level's ring; and the turns in which each stage has work."""
    rings = [1] * len(program.levels)
    active = [[0] * len(level.stages) for level in program.levels]
    for before, after in turns(program, size, step):
        oldest = before[-1][-1]
        for index, level in reversed(list(enumerate(program.levels))):
            rings[index] = max(rings[index], after[index][0] - oldest)
            lifts = [before[index][n] for n, s in enumerate(level.stages) if isinstance(s, Lift)]
            oldest = origin(min(lifts, default=0), level.rate)[0]
            for n in range(len(level.stages)):
                active[index][n] += after[index][n] > before[index][n]
    return rings, active


def _rows(program: WindowedProgram, size: Size, band: range) -> Rows:
    """The rows that each stage must get right. Those of a level's first stage are what it holds."""
    found, rows = [], band
    for level, grid in zip(program.levels[::-1], program.grids(size)[::-1], strict=True):
        own = []
        for stage in reversed(level.stages):
            own.append(rows)
            rows = reach(rows, grid.height, window_of(stage)[1])
        held = aligned_rows(rows, level.side)
        found.append([held, *own[-2::-1]])
        rows = range(held.start // level.side, held.stop // level.side)
    return found[::-1]


@lru_cache(maxsize=64)
def _bands(program: WindowedProgram, size: Size, count: int) -> list[Rows]:
    """The first and last band have a halo on one side only, and are taller by as much."""
    height = program.grids(size)[-1].height
    halo = sum(window_of(stage)[1] // 2 for stage in program.levels[-1].stages)
    halo = min(halo, (height - count) // 2)
    seams = [halo + (height - 2 * halo) * n // count for n in range(1, count)]
    return [_rows(program, size, range(*ends)) for ends in itertools.pairwise((0, *seams, height))]


@dataclass(frozen=True, eq=False)
class WindowedPlan(TokenPlan):
    program: WindowedProgram
    step: int
    #: The frames of queries that attend at once, on the level with the largest frames.
    burst: int
    band_count: int
    #: Whether the last level's halos wait in RAM between turns.
    spills: bool = False

    @cached_property
    def spilled_halos(self) -> dict[tuple[int, int], int]:
        """Their numbers, by level and stage. There are none where that would save nothing."""
        last, frames = len(self.program.levels) - 1, self.grids[-1].frames
        stages = self.program.levels[last].stages
        own = [(last, n) for n, stage in enumerate(stages) if 1 < window_of(stage)[0] < frames]
        saves = self.spills and len(own) > SLOTS
        return {place: number for number, place in enumerate(own)} if saves else {}

    def halo_region(self, level: int, n: int) -> tuple[object, ...]:
        number = self.spilled_halos.get((level, n))
        return ("halo", level, n) if number is None else ("halo slot", number % SLOTS)

    @cached_property
    def grids(self) -> list[Size]:
        return self.program.grids(self.size)

    @property
    def bands(self) -> list[Rows]:
        return _bands(self.program, self.size, self.band_count)

    @property
    def tallest_band(self) -> int:
        """In rows of tokens that leave."""
        return max(len(band[-1][-1]) for band in self.bands)

    @property
    def rings(self) -> list[int]:
        return _timing(self.program, self.size, self.step)[0]

    @property
    def held_frames(self) -> int:
        """No frame is whole before the last band."""
        return self.grids[-1].frames if self.band_count > 1 else 0

    @cached_property
    def memory(self) -> Memory:
        program, head, dtype = self.program, self.program.head, self.target.dtype
        regions: dict[object, int] = {}
        qkv = scratch = lifted = slot = 0
        for index, (level, grid) in enumerate(zip(program.levels, self.grids, strict=True)):
            tokens = max(len(band[index][0]) for band in self.bands) * grid.width
            frame = tokens * level.width * dtype.itemsize
            regions["stream", index] = self.rings[index] * frame
            scratch = max(scratch, min(self.burst, self.rings[index]) * frame)
            for n, stage in enumerate(level.stages):
                if isinstance(stage, Attention):
                    window = window_of(stage)[0]
                    halo = window // 2 * frame * (grid.frames > window)
                    if (index, n) in self.spilled_halos:
                        slot = max(slot, round_up(halo, ALIGNMENT))
                    else:
                        regions[self.halo_region(index, n)] = halo
                    qkv = max(qkv, 3 * frame * min(self.burst + window - 1, grid.frames))
                elif isinstance(stage, FeedForward):
                    up = [linear.shape for linear in stage.up]
                    least = feed_forward_bytes(_LEAST_TILE_TOKENS, up, stage.down.shape, dtype)
                    qkv = max(qkv, least)
                else:
                    lifted += stage.linear.weights * dtype.itemsize
        rows = self.tallest_band
        frames, width = min(self.step, self.grids[-1].frames), self.grids[-1].width
        regions["patches"] = frames * rows * width * head.linear.outputs * dtype.itemsize
        regions |= {("halo slot", number): slot for number in range(SLOTS)}
        regions |= {"qkv": qkv, "scratch": scratch}
        band = Size(frames, rows * head.patch, width * head.patch)
        staging = staging_in(self.size._replace(frames=1), program.in_channels)
        # The rearranged weights of the lifts, and a frame of noise with its patches.
        transient = 2 * lifted + 3 * tokens * head.linear.outputs * dtype.itemsize
        ways = staging, staging_out(band, head.channels)
        spilled = home_bytes(slot, len(self.spilled_halos))
        return Memory(aligned(regions.items()), transient, *ways, spilled)

    @cached_property
    def cost(self) -> float:
        active, done, least = _timing(self.program, self.size, self.step)[1], 0.0, 0.0
        for index, (level, grid) in enumerate(zip(self.program.levels, self.grids, strict=True)):
            for n, stage in enumerate(level.stages):
                rows = sum(len(band[index][n]) for band in self.bands)
                frames, height, width = window_of(stage)
                each = float(sum(linear.weights for linear in stage.linears))
                again = 0
                if isinstance(stage, Attention):
                    each += _ATTENTION_WEIGHT * 2 * frames * height * width * level.width
                    again = 2 * stage.qkv.weights * (frames - 1) * (active[index][n] - 1)
                elif isinstance(stage, Lift):
                    each /= level.rate * level.side**2
                done += (each * grid.frames + again) * rows * grid.width
                least += each * grid.frames * grid.height * grid.width
        return done / least * (_SPILL_COST if self.spilled_halos else 1)

    def __str__(self) -> str:
        bands = f", {self.band_count} bands" if self.band_count > 1 else ""
        spilled = self.memory.spilled
        waiting = f", {spilled / 2**30:.2f} GiB waiting in RAM" if spilled else ""
        return f"{self.step} frames a step{bands}{waiting}"


def candidates(program: WindowedProgram, size: Size, target: TokenTarget) -> Iterator[WindowedPlan]:
    """By rising cost."""
    plans = []
    for count in range(1, ceil_div(program.grids(size)[-1].height, 2) + 1):
        more = [WindowedPlan(size, target, program, *steps, count) for steps in _STEPS]
        if count > 1 and more[0].cost > _MOST_COST:
            break
        more += [each for plan in more if (each := replace(plan, spills=True)).spilled_halos]
        plans += [plan for plan in more if count == 1 or plan.cost <= _MOST_COST]
    return iter(sorted(plans, key=lambda plan: plan.cost))
