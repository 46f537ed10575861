"""Places a schedule in an arena that is too small for it, letting buffers wait in host memory.

The whole schedule is known, so eviction follows Belady's rule: the buffer whose next use is latest
goes. Where there are enough free bytes but no gap, the neighbours with the least bytes / (steps to
next use) go instead. A buffer's spill starts as soon as it is written, and its fetch a few steps
early. Nothing is rounded on the way: the result does not depend on what was moved.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left

from ...interrupts import polled
from ...ir import ALIGNMENT, Buffer
from .allocate import Moves, Placement
from .handover import handover
from .liveness import Liveness
from .loop import Heirs, Loop, lines_of
from .space import Space

# Small buffers would splinter the space of large ones, so they fill the arena from the top.
_SMALL_SHARE = 3
_PREFETCH_STEPS = 8


class DoesNotFit(Exception):
    """One step alone needs more than the capacity."""


def place_within(liveness: Liveness, capacity: int, loop: Loop | None, heirs: Heirs) -> Placement:
    if capacity < liveness.max_step_bytes:
        raise DoesNotFit
    placer = _Placer(liveness, capacity // ALIGNMENT * ALIGNMENT)
    body = loop.body if loop else range(0)
    before, after = placer.run(range(body.start)), placer.run(body)
    placer.run(range(body.stop, len(liveness.steps)))
    placer.spill_whole(lines_of(heirs))
    between = handover(heirs, before, after, placer.size) if loop else None
    return Placement(placer.moves, placer.size, placer.release_homes(), between)


class _Placer:
    def __init__(self, liveness: Liveness, size: int) -> None:
        self.liveness, self.size = liveness, size
        self.small = max(buffer.bytes for buffer in liveness.uses) // _SMALL_SHARE
        self.space = Space(size)
        self.moves = [Moves() for _ in polled(liveness.steps)]
        self.now = 0
        self.offsets: dict[Buffer, int] = {}
        self.last_write: dict[Buffer, int] = {}
        self.spilled_at: dict[Buffer, int] = {}
        self.fetched_at: dict[Buffer, int] = {}
        self.away: set[Buffer] = set()
        #: (minus the next use, a tie-break, buffer); stale entries are skipped.
        self.latest: list[tuple[int, int, Buffer]] = []
        self.pushed = 0

    def run(self, steps: range) -> dict[Buffer, int]:
        """Returns the offsets of what is in the arena after them."""
        for now in polled(steps):
            self.now, buffers = now, self.liveness.operands[now]
            moves, in_place = self.moves[self.now], self.liveness.in_place[self.now]
            if not self._place_step():
                self._start_afresh()
            started = [self.fetched_at.pop(buffer, -1) for buffer in buffers]
            moves.after_fetch = max(moves.after_fetch, *started)
            if self.away:
                self._prefetch()
            self.last_write.update(dict.fromkeys(self.liveness.written[self.now], self.now))
            overwritten = set(in_place.values())
            for buffer in buffers:
                if self.liveness.uses[buffer][-1] > self.now:
                    self._queue(buffer, self.now + 1)
                elif buffer in overwritten:
                    del self.offsets[buffer]
                else:
                    self.space.give(self.offsets.pop(buffer), buffer.bytes)
        return self.offsets.copy()

    def spill_whole(self, lines: list[list[Buffer]]) -> None:
        """If one of a line is spilled, all must be: each plays every part in some turn."""
        for line in lines:
            for buffer in line if any(each in self.spilled_at for each in line) else ():
                self._spill(buffer)

    def release_homes(self) -> int:
        """Has each home given up at its buffer's last use. Returns the most that they all take."""
        for buffer in self.spilled_at:
            self.moves[self.liveness.uses[buffer][-1]].releases.append(buffer)
        homeless, taken, most = set(self.spilled_at), 0, 0
        for moves in polled(self.moves):
            new = homeless.intersection(moves.spills)
            homeless -= new
            taken += sum(b.bytes for b in new) - sum(b.bytes for b in moves.releases)
            most = max(most, taken)
        return most

    def _place_step(self) -> bool:
        in_place = self.liveness.in_place[self.now]
        missing = [
            b
            for b in self.liveness.operands[self.now]
            if b not in self.offsets and b not in in_place
        ]
        groups = [[buffer] for buffer in missing]
        if self.liveness.side_by_side(self.now):
            together = self.liveness.written[self.now]
            groups = [together, *(group for group in groups if group[0] not in together)]
        if not all(self._admit(group, self.now) for group in groups):
            return False
        for new, old in in_place.items():
            self._put(new, self.offsets[old])
        return True

    def _start_afresh(self) -> None:
        """What this step names has splintered the arena: empties it, and places them in a row."""
        moves = self.moves[self.now]
        for buffer, _ in moves.places:
            self.space.give(self.offsets.pop(buffer), buffer.bytes)
        self.away.update(moves.fetches)
        moves.places, moves.fetches = [], []
        for buffer in list(self.offsets):
            moves.after_fetch = max(moves.after_fetch, self.fetched_at.pop(buffer, -1))
            self._evict(buffer)
        if not self._place_step():
            raise DoesNotFit

    def _prefetch(self) -> None:
        horizon = min(self.now + _PREFETCH_STEPS, len(self.moves) - 1)
        for index in range(self.now + 1, horizon + 1):
            for buffer in self.liveness.operands[index]:
                if buffer in self.away:
                    if not self._admit([buffer], horizon + _PREFETCH_STEPS):
                        return
                    self._queue(buffer, self.now)

    def _admit(self, group: list[Buffer], keep_until: int) -> bool:
        """Places buffers side by side, sending away none that is used by step ``keep_until``."""
        size = sum(buffer.bytes for buffer in group)
        while (offset := self.space.take(size, group[0].bytes < self.small)) is None:
            scarce = self.space.total < size
            victims = self._latest(keep_until) if scarce else self._window(size, keep_until)
            if not victims:
                return False
            for victim in victims:
                self._evict(victim)
        for buffer in group:
            self._put(buffer, offset)
            offset += buffer.bytes
        return True

    def _put(self, buffer: Buffer, offset: int) -> None:
        self.offsets[buffer] = offset
        self.moves[self.now].places.append((buffer, offset))
        if buffer in self.away:
            self.away.remove(buffer)
            self.moves[self.now].fetches.append(buffer)
            self.fetched_at[buffer] = self.now

    def _next_use(self, buffer: Buffer, step: int) -> int:
        uses = self.liveness.uses[buffer]
        return uses[bisect_left(uses, step)]

    def _queue(self, buffer: Buffer, step: int) -> None:
        self.pushed += 1
        heapq.heappush(self.latest, (-self._next_use(buffer, step), self.pushed, buffer))

    def _may_leave(self, buffer: Buffer, keep_until: int) -> bool:
        return buffer not in self.fetched_at and self._next_use(buffer, self.now) > keep_until

    def _latest(self, keep_until: int) -> list[Buffer]:
        while self.latest and -self.latest[0][0] > keep_until:
            buffer = heapq.heappop(self.latest)[2]
            if buffer in self.offsets and self._may_leave(buffer, keep_until):
                return [buffer]
        return []

    def _window(self, size: int, keep_until: int) -> list[Buffer]:
        """The neighbours whose leaving opens a gap of ``size`` at the least cost."""
        resident = sorted(self.offsets, key=self.offsets.__getitem__)
        costs = [
            buffer.bytes / (self._next_use(buffer, self.now) - self.now)
            if self._may_leave(buffer, keep_until)
            else None
            for buffer in resident
        ]
        starts = [self.offsets[buffer] for buffer in resident] + [self.size]
        stops = [0] + [self.offsets[buffer] + buffer.bytes for buffer in resident]
        best, chosen, first, total = float("inf"), slice(0), 0, 0.0
        for last, cost in enumerate(costs):
            if cost is None:
                first, total = last + 1, 0.0
                continue
            total += cost
            while first <= last and starts[last + 1] - stops[first] >= size:
                if total < best:
                    best, chosen = total, slice(first, last + 1)
                total -= costs[first] or 0.0
                first += 1
        return resident[chosen]

    def _evict(self, buffer: Buffer) -> None:
        if self._spill(buffer):
            moves = self.moves[self.now]
            moves.after_spill = max(moves.after_spill, self.spilled_at[buffer])
        self.space.give(self.offsets.pop(buffer), buffer.bytes)
        self.away.add(buffer)

    def _spill(self, buffer: Buffer) -> bool:
        """Has it copied to RAM after its last write so far. Returns whether that is news."""
        written = self.last_write[buffer]
        if is_new := self.spilled_at.get(buffer) != written:
            self.spilled_at[buffer] = written
            self.moves[written].spills.append(buffer)
        return is_new
