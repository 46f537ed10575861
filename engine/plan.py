"""A plan: the steps of one call, where every buffer lies, and the memory that it all takes.

Planning is a pure function of program, size, target and budget, and needs no GPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .arena import Placement, Uses, place
from .eviction import place_within
from .overhead import Overhead, overhead_of
from .program import Program, Size, lowest_size, output_size, sizes
from .schedule import Cuts, schedule
from .steps import Emit, Step
from .target import Target


class Call(NamedTuple):
    """What is to be run."""

    program: Program
    size: Size
    clips: int
    target: Target


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    size: Size
    target: Target
    cuts: Cuts
    steps: list[Step]
    placement: Placement
    outside: Overhead

    @property
    def bytes(self) -> int:
        """All the VRAM that the call takes, beyond the host's own weights."""
        return self.placement.arena_bytes + self.outside.bytes

    @property
    def ram_bytes(self) -> int:
        """All the RAM that running it takes, beyond the input and the result."""
        return self.placement.host_bytes + self.outside.ram_bytes

    @cached_property
    def held_frames(self) -> int:
        """The most output frames that are begun but not whole at one time; 0 without bands."""
        height = output_size(self.program, self.size).height
        held = most = 0
        for step in self.steps:
            if isinstance(step, Emit):
                held += len(step.frames) * ((step.rows.start == 0) - (step.rows.stop == height))
                most = max(most, held)
        return most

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


class Draft(NamedTuple):
    """A schedule that has no places yet."""

    call: Call
    cuts: Cuts
    uses: Uses
    outside: Overhead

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
    program, size, clips, target = call
    steps = schedule(program, size, clips, target, cuts)
    return Draft(call, cuts, Uses(steps), overhead_of(program, size, target, steps))
