"""The memory that a schedule takes beside its arena: staging slots, and steps' workspaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...kernels_native.util import round_up
from ..interrupts import polled
from ..ir import Program, Size, Step, Target, output_size, steps

HOST_SLOTS = 3
DEVICE_SLOTS = 2

_MIB = 1 << 20
# Staged values are fp32 at the widest.
_VALUE_BYTES = 4
# Norm gains, library handles' workspaces and the allocator's rounding.
_SUNDRY_BYTES = 64 * _MIB
_MOST_SLACK_PARTS = 20


class Staging(NamedTuple):
    """The transfers of frames that cross between host and device in one direction."""

    #: In the largest.
    values: int
    transfers: int

    @property
    def block_bytes(self) -> int:
        """Of one staging slot."""
        return _VALUE_BYTES * self.values

    @property
    def host_slots(self) -> int:
        return min(self.transfers, HOST_SLOTS)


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
    is_native = target.backend.is_native
    for step in polled(schedule):
        if is_native and step.recordable():
            continue
        if isinstance(step, steps.Load):
            # An input that is unfolded reads one more row each way.
            rows_in.append(len(step.frames) * min(len(step.rows) + 2, size.height))
        elif isinstance(step, steps.Emit):
            rows_out.append(len(step.frames) * len(step.rows))
        workspace = max(workspace, step.workspace(target))
    row_out = output_size(program, size).width * program.output.channels
    loads = Staging(max(rows_in) * size.width * program.input.channels, len(rows_in))
    emits = Staging(max(rows_out) * row_out, len(rows_out))
    if max(program.input.patch, program.output.patch) > 1:
        # Patches are rearranged in a copy of the tile.
        workspace = max(workspace, loads.block_bytes, emits.block_bytes)
    total = DEVICE_SLOTS * (loads.block_bytes + emits.block_bytes) + workspace + _SUNDRY_BYTES
    return Overhead(loads, emits, round_up(total, 2 * _MIB), workspace)
