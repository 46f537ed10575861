"""Gives every buffer an offset in one arena for its live range, when nothing has to spill.

This is dynamic storage allocation, solved greedily by size x lifetime: large and long-lived buffers
choose first, each the lowest offset that is free throughout, so the small and brief fill the gaps.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from ....kernels_native.util import ceil_div, round_up
from ...interrupts import polled
from ...ir import ALIGNMENT, Buffer
from .handover import Handover, handover
from .liveness import Liveness
from .loop import Heirs, Loop

_UNITS = 256
_RUN_STEPS = 16
_WORTH_A_SECOND_TRY = 1 << 30


class Moves:
    """What happens around one step. Transfers are named by the step that they were started at."""

    __slots__ = ("after_fetch", "after_spill", "fetches", "places", "releases", "spills")

    def __init__(self) -> None:
        #: Before it, in this order: wait for a spill, give buffers their offsets, start fetches,
        #: and wait for a fetch.
        self.after_spill = -1
        self.places: list[tuple[Buffer, int]] = []
        self.fetches: list[Buffer] = []
        self.after_fetch = -1
        #: After it: give up homes, which are buffers' places in RAM, and start copies to homes.
        self.releases: list[Buffer] = []
        self.spills: list[Buffer] = []


class Placement(NamedTuple):
    #: One for each step.
    moves: list[Moves]
    arena_bytes: int
    #: The spill area. Homes in it are found as the plan runs, and may be in several parts.
    host_bytes: int
    #: What happens between two turns, if there is a loop.
    handover: Handover | None = None


def place(liveness: Liveness) -> Placement:
    allocations = _allocations(liveness)
    # No one weighing of lifetime against size is best for every network.
    powers = (1.0, 0.5) if liveness.peak > _WORTH_A_SECOND_TRY else (1.0,)
    orders = (
        sorted(allocations, key=lambda a: -a.bytes * (a.last - a.first + 1) ** n) for n in powers
    )
    return min((_place_in_order(liveness, order) for order in orders), key=lambda p: p.arena_bytes)


def with_handover(placement: Placement, loop: Loop, heirs: Heirs) -> Placement:
    """For a placement in which no buffer moves."""
    offsets = dict(p for moves in placement.moves[: loop.body.stop] for p in moves.places)
    return placement._replace(handover=handover(heirs, offsets, offsets, placement.arena_bytes))


def _place_in_order(liveness: Liveness, allocations: list[_Allocation]) -> Placement:
    # A power-of-two share of the largest, so that frames of half and a quarter its size tile it.
    unit = round_up(ceil_div(max(buffer.bytes for buffer in liveness.uses), _UNITS), ALIGNMENT)
    taken = _Timeline(len(liveness.steps))
    moves, size = [Moves() for _ in polled(liveness.steps)], 0
    for allocation in polled(allocations):
        start = taken.claim(allocation.first, allocation.last + 1, ceil_div(allocation.bytes, unit))
        for buffer, offset in allocation.members:
            moves[liveness.uses[buffer][0]].places.append((buffer, start * unit + offset))
        size = max(size, start * unit + allocation.bytes)
    return Placement(moves, size, 0)


class _Timeline:
    """The units that are taken at each step, a bit for each. Steps are also kept in runs, so that a
    long live range is not gone through step by step."""

    def __init__(self, steps: int) -> None:
        self._at_step = [0] * steps
        self._throughout_run = [0] * (steps // _RUN_STEPS + 1)
        self._within_run = self._throughout_run.copy()

    def claim(self, start: int, stop: int, units: int) -> int:
        """Takes the lowest units that are free from step ``start`` up to ``stop``."""
        touched = slice(start // _RUN_STEPS, ceil_div(stop, _RUN_STEPS))
        whole = slice(ceil_div(start, _RUN_STEPS), stop // _RUN_STEPS)
        head = slice(start, min(whole.start * _RUN_STEPS, stop))
        tail = slice(max(whole.stop * _RUN_STEPS, head.stop), stop)
        steps, throughout, within = self._at_step, self._throughout_run, self._within_run
        taken = reduce(or_, steps[head] + steps[tail] + throughout[touched] + within[whole])
        lowest = _lowest_gap(taken, units)
        claim = ((1 << units) - 1) << lowest
        for table, part in ((steps, head), (steps, tail), (throughout, whole), (within, touched)):
            table[part] = [bits | claim for bits in table[part]]
        return lowest


@dataclass
class _Allocation:
    """Buffers that share a place: side by side, or one after another in place."""

    #: Each with its offset within the place.
    members: list[tuple[Buffer, int]]
    bytes: int
    #: The live range, in steps.
    first: int
    last: int


def _allocations(liveness: Liveness) -> list[_Allocation]:
    allocations: list[_Allocation] = []
    homes: dict[Buffer, tuple[_Allocation, int]] = {}
    for index, written in enumerate(polled(liveness.written)):
        for position, buffer in enumerate(written):
            if buffer in homes:
                continue
            if buffer in liveness.in_place[index]:
                allocation, offset = homes[liveness.in_place[index][buffer]]
            else:
                if not (position and liveness.side_by_side(index)):
                    allocations.append(_Allocation([], 0, index, index))
                allocation, offset = allocations[-1], allocations[-1].bytes
                allocation.bytes += buffer.bytes
            allocation.members.append((buffer, offset))
            allocation.last = max(allocation.last, liveness.uses[buffer][-1])
            homes[buffer] = allocation, offset
    return allocations


def _lowest_gap(bits: int, length: int) -> int:
    """The lowest position from which ``length`` bits are clear."""
    # Smear each set bit down, by doubling, until bit i is the OR of bits i to i + length - 1.
    covered = 1
    while covered < length:
        shift = min(covered, length - covered)
        bits |= bits >> shift
        covered += shift
    # Adding 1 carries through the trailing ones, and sets the lowest clear bit.
    lowest_clear = ~bits & (bits + 1)
    return lowest_clear.bit_length() - 1
