"""Gives every buffer a place in one allocation, for as long as some step still names it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from ..kernels_native._frames import ceil_div, round_up
from .interrupts import polled
from .steps import ALIGNMENT, Buffer, Normalise, Step, overwritable, reads, writes

_UNITS = 256
_RUN_STEPS = 16
_WORTH_A_SECOND_TRY = 1 << 30


class Moves:
    """What happens around one step. Transfers are named by the step that they were started at."""

    __slots__ = ("after_fetch", "after_spill", "fetches", "places", "spills")

    def __init__(self) -> None:
        #: Before it, in this order: wait for a spill, give buffers their offsets, start fetches,
        #: and wait for a fetch.
        self.after_spill = -1
        self.places: list[tuple[Buffer, int]] = []
        self.fetches: list[Buffer] = []
        self.after_fetch = -1
        #: After it: start copies to the host.
        self.spills: list[Buffer] = []


class Placement(NamedTuple):
    moves: list[Moves]
    arena_bytes: int
    host_offsets: dict[Buffer, int]
    host_bytes: int
    fetched_bytes: int


class Uses:
    """When each buffer of a schedule is used."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.written = [writes(step) for step in polled(steps)]
        self.named = [
            list(dict.fromkeys(reads(s) + self.written[i])) for i, s in enumerate(polled(steps))
        ]
        self.times: dict[Buffer, list[int]] = {}
        for index, buffers in enumerate(polled(self.named)):
            for buffer in buffers:
                self.times.setdefault(buffer, []).append(index)
        #: For each step, the outputs that take over the place of an input that ends there.
        self.heirs = [
            {new: old for new, old in overwritable(step) if self._succeeds(new, old, index)}
            for index, step in enumerate(polled(steps))
        ]
        #: The most bytes that are ever live, and the most that one step names.
        self.peak = self.floor = live = 0
        for index, buffers in enumerate(polled(self.named)):
            shared = sum(buffer.bytes for buffer in self.heirs[index])
            live += sum(buffer.bytes for buffer in buffers if self.times[buffer][0] == index)
            self.peak = max(self.peak, live - shared)
            self.floor = max(self.floor, sum(buffer.bytes for buffer in buffers) - shared)
            live -= sum(buffer.bytes for buffer in buffers if self.times[buffer][-1] == index)

    def _succeeds(self, new: Buffer, old: Buffer, index: int) -> bool:
        return self.times[new][0] == index == self.times[old][-1]


def place(uses: Uses) -> Placement:
    """Keeps everything in the arena. Large and long-lived buffers choose first, each the lowest
    place that is free for its whole life, so the small and brief ones fill the gaps."""
    tenants = _tenants(uses)
    # No one weighing of lifetime against size is best for every network.
    powers = (1.0, 0.5) if uses.peak > _WORTH_A_SECOND_TRY else (1.0,)
    orders = (sorted(tenants, key=lambda t: -t.bytes * (t.last - t.first + 1) ** n) for n in powers)
    return min((_place_in_order(uses, order) for order in orders), key=lambda p: p.arena_bytes)


def _place_in_order(uses: Uses, tenants: list[_Tenant]) -> Placement:
    # A power-of-two share of the largest, so that frames of half and a quarter its size tile it.
    unit = round_up(ceil_div(max(buffer.bytes for buffer in uses.times), _UNITS), ALIGNMENT)
    taken = _Timeline(len(uses.steps))
    moves, size = [Moves() for _ in polled(uses.steps)], 0
    for tenant in polled(tenants):
        start = taken.claim(tenant.first, tenant.last + 1, ceil_div(tenant.bytes, unit))
        for buffer, offset in tenant.members:
            moves[uses.times[buffer][0]].places.append((buffer, start * unit + offset))
        size = max(size, start * unit + tenant.bytes)
    return Placement(moves, size, {}, 0, 0)


class _Timeline:
    """The units that are taken at each step, a bit for each. Steps are also kept in runs, so that a
    long life is not gone through step by step."""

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
        claim = (1 << units) - 1 << lowest
        for table, part in ((steps, head), (steps, tail), (throughout, whole), (within, touched)):
            table[part] = [bits | claim for bits in table[part]]
        return lowest


@dataclass
class _Tenant:
    """Buffers that share a place: side by side, or one after another as heirs."""

    members: list[tuple[Buffer, int]]
    bytes: int
    first: int
    last: int


def _tenants(uses: Uses) -> list[_Tenant]:
    tenants: list[_Tenant] = []
    homes: dict[Buffer, tuple[_Tenant, int]] = {}
    for index, step in enumerate(polled(uses.steps)):
        together = isinstance(step, Normalise) and step.together
        for position, buffer in enumerate(uses.written[index]):
            if buffer in homes:
                continue
            if buffer in uses.heirs[index]:
                tenant, offset = homes[uses.heirs[index][buffer]]
            else:
                if not (together and position):
                    tenants.append(_Tenant([], 0, index, index))
                tenant, offset = tenants[-1], tenants[-1].bytes
                tenant.bytes += buffer.bytes
            tenant.members.append((buffer, offset))
            tenant.last = max(tenant.last, uses.times[buffer][-1])
            homes[buffer] = tenant, offset
    return tenants


def _lowest_gap(bits: int, length: int) -> int:
    """The lowest position from which ``length`` bits are clear."""
    covered = 1
    while covered < length:
        shift = min(covered, length - covered)
        bits |= bits >> shift
        covered += shift
    return (~bits & bits + 1).bit_length() - 1
