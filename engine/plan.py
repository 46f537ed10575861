"""A plan: the steps of one call, where every buffer lies, and the memory that it all takes.

Planning is a pure function of program, size, target and budget, and needs no GPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..kernels_native import _backend
from ..kernels_native._frames import round_up
from . import steps
from .arena import Placement, Uses, place
from .eviction import place_within
from .filters import derive_bytes
from .program import Program, Size, sizes
from .schedule import Cuts, schedule
from .steps import Step
from .target import Target
from .transfer import staging_bytes

_MIB = 1 << 20
# Norm gains, library handles' workspaces and the allocator's rounding.
_SUNDRY_BYTES = 64 * _MIB
_MOST_SLACK_PARTS = 20


class Call(NamedTuple):
    """What is to be run."""

    program: Program
    size: Size
    clips: int
    target: Target


class Outside(NamedTuple):
    """What a schedule needs beside its arena."""

    input_block: int
    output_block: int
    bytes: int
    #: The part of ``bytes`` that single steps take from the allocator and give back.
    transient: int

    def slack(self, budget: int) -> int:
        """What a budget keeps free, since an allocator's pool splinters as transients come and go:
        cudaMallocAsync has reserved as much again as the largest of them."""
        return min(self.transient, budget // _MOST_SLACK_PARTS)


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    size: Size
    target: Target
    cuts: Cuts
    steps: list[Step]
    placement: Placement
    outside: Outside

    @property
    def bytes(self) -> int:
        """All the VRAM that the call takes, beyond the host's own weights."""
        return self.placement.arena_bytes + self.outside.bytes

    def __str__(self) -> str:
        parts = [f"{self.cuts.step} frames a step"]
        if self.target.winograd > 1:
            parts.append(f"Winograd F({self.target.winograd},3)")
        if self.cuts.band_rows:
            scale = (
                max(size.height for size in sizes(self.program, self.size))
                // lowest_size(self.program, self.size).height
            )
            parts.append(f"bands of {self.cuts.band_rows * scale} rows")
        if self.placement.host_bytes:
            parts.append(f"{self.placement.host_bytes / 2**30:.2f} GiB waiting in RAM")
        return ", ".join(parts)


def lowest_size(program: Program, size: Size) -> Size:
    found = sizes(program, size)
    return Size(*map(min, zip(*(found[index] for index in program.live), strict=True)))


def output_size(program: Program, size: Size) -> Size:
    frames, height, width = sizes(program, size)[program.output.source]
    return Size(frames, height * program.output.patch, width * program.output.patch)


class Draft(NamedTuple):
    """A schedule that has no places yet."""

    call: Call
    cuts: Cuts
    uses: Uses
    outside: Outside

    def finish(self, budget: int | None) -> Plan:
        """Raises DoesNotFit."""
        outside, room = self.outside, math.inf
        if budget is not None:
            slack = max(min(outside.slack(budget), budget - outside.bytes - self.uses.floor), 0)
            outside = outside._replace(bytes=outside.bytes + slack)
            room = budget - outside.bytes
        placement = place(self.uses) if self.uses.peak <= room else None
        if placement is None or placement.arena_bytes > room:
            placement = place_within(self.uses, int(room))
        program, size, _, target = self.call
        return Plan(program, size, target, self.cuts, list(self.uses.steps), placement, outside)


def draft(call: Call, cuts: Cuts) -> Draft:
    done = schedule(*call, cuts)
    return Draft(call, cuts, Uses(done), _outside(call, done))


def _outside(call: Call, done: list[Step]) -> Outside:
    program, size = call.program, call.size
    rows_in = rows_out = transient = 0
    for step in done:
        if isinstance(step, steps.Load):
            rows_in = max(rows_in, len(step.frames) * min(len(step.rows) + 2, size.height))
        elif isinstance(step, steps.Emit):
            rows_out = max(rows_out, len(step.frames) * len(step.rows))
        else:
            transient = max(transient, _transient_bytes(step, call.target))
    block_in = rows_in * size.width * program.input.channels
    block_out = rows_out * output_size(program, size).width * program.output.channels
    if max(program.input.patch, program.output.patch) > 1:
        transient = max(transient, 4 * block_in, 4 * block_out)
    total = staging_bytes(4 * (block_in + block_out)) + transient + _SUNDRY_BYTES
    return Outside(block_in, block_out, round_up(total, 2 * _MIB), transient)


def _transient_bytes(step: Step, target: Target) -> int:
    """What a step takes from torch's allocator while it runs."""
    if isinstance(step, steps.Pack):
        return derive_bytes(step.conv, step.shape)
    if isinstance(step, steps.Attend) and not target.backend.attends(step.outputs[0].shape[2]):
        # The result, and the fp32 sums behind it.
        return 3 * step.outputs[0].buffer.bytes
    if isinstance(step, steps.Average):
        cell = next(view for view in step.inputs[0] if view).buffer.bytes * step.pool.frames
        return cell + step.outputs[0].buffer.bytes
    if isinstance(step, steps.Rescale) and not target.backend.is_native:
        return step.outputs[0].buffer.bytes + 9 * step.inputs[0].buffer.bytes
    if isinstance(step, steps.Convolve):
        job = step.jobs[0]
        ends = [next(view for view in views if view).shape for views in (job.inputs, job.outputs)]
        return _backend.transient_bytes(job.shape, len(step.jobs), *ends)
    if isinstance(step, steps.Normalise) and not target.backend.is_native:
        return 16 * math.prod(next(view for view in step.outputs if view).shape)
    return 0
