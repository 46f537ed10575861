"""The memory that a schedule takes beside its arena: staging slots, and steps' workspaces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels_native import _backend
from ..kernels_native._frames import round_up
from . import steps
from .filters import derive_bytes
from .interrupts import polled
from .program import Program, Size, output_size
from .steps import Step
from .target import Target

HOST_SLOTS = 3
DEVICE_SLOTS = 2

_MIB = 1 << 20
# Staged values are fp32 at the widest.
_VALUE_BYTES = 4
# Norm gains, library handles' workspaces and the allocator's rounding.
_SUNDRY_BYTES = 64 * _MIB
_MOST_SLACK_PARTS = 20


class Staging(NamedTuple):
    """The blocks of frames that cross between host and device in one direction."""

    #: In the largest block.
    values: int
    blocks: int

    @property
    def block_bytes(self) -> int:
        return _VALUE_BYTES * self.values

    @property
    def host_slots(self) -> int:
        return min(self.blocks, HOST_SLOTS)


class Overhead(NamedTuple):
    input: Staging
    output: Staging
    #: All its VRAM.
    bytes: int
    #: The part of ``bytes`` that single steps take from the allocator and give back.
    workspace: int

    @property
    def ram_bytes(self) -> int:
        return sum(way.host_slots * way.block_bytes for way in (self.input, self.output))

    def slack(self, budget: int) -> int:
        """What a budget keeps free, since an allocator's pool splinters as workspaces come and go:
        cudaMallocAsync has reserved as much again as the largest of them."""
        return min(self.workspace, budget // _MOST_SLACK_PARTS)


def overhead_of(program: Program, size: Size, target: Target, schedule: Sequence[Step]) -> Overhead:
    rows_in, rows_out, workspace = [], [], 0
    for step in polled(schedule):
        if isinstance(step, steps.Load):
            # An input that is unfolded reads one more row each way.
            rows_in.append(len(step.frames) * min(len(step.rows) + 2, size.height))
        elif isinstance(step, steps.Emit):
            rows_out.append(len(step.frames) * len(step.rows))
        workspace = max(workspace, _transient_bytes(step, target))
    row_out = output_size(program, size).width * program.output.channels
    loads = Staging(max(rows_in) * size.width * program.input.channels, len(rows_in))
    emits = Staging(max(rows_out) * row_out, len(rows_out))
    if max(program.input.patch, program.output.patch) > 1:
        # Patches are rearranged in a copy of the block.
        workspace = max(workspace, loads.block_bytes, emits.block_bytes)
    total = DEVICE_SLOTS * (loads.block_bytes + emits.block_bytes) + workspace + _SUNDRY_BYTES
    return Overhead(loads, emits, round_up(total, 2 * _MIB), workspace)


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
