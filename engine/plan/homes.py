"""Gives each spilled buffer a home in RAM, from its first spill to its last use, by first fit.

In a loop, a buffer's heir must be found where the buffer was. Mostly the heir is spilled after the
buffer has died, and simply has the same home, which others may borrow in between. Where their lives
overlap, each has a home of its own throughout, and they exchange homes between turns.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence

from ..interrupts import polled
from ..ir import Buffer
from .allocate import Moves
from .liveness import Liveness


class Space:
    """Free ranges, in address order."""

    def __init__(self, size: int) -> None:
        self.free = [(0, size)]
        self.total = size

    def take(self, size: int, from_end: bool = False) -> int | None:
        for at in reversed(range(len(self.free))) if from_end else range(len(self.free)):
            start, stop = self.free[at]
            if stop - start >= size:
                rest = (start, stop - size) if from_end else (start + size, stop)
                self.free[at : at + 1] = [rest] if stop - start > size else []
                self.total -= size
                return stop - size if from_end else start
        return None

    def give(self, start: int, size: int) -> None:
        self.total += size
        stop, at = start + size, bisect_left(self.free, (start, 0))
        if at < len(self.free) and self.free[at][0] == stop:
            stop = self.free.pop(at)[1]
        if at and self.free[at - 1][1] == start:
            self.free[at - 1] = (self.free[at - 1][0], stop)
        else:
            insort(self.free, (start, stop))


def place_in_ram(
    liveness: Liveness, moves: Sequence[Moves], lines: list[list[Buffer]], body: range
) -> tuple[dict[Buffer, int], int]:
    """The homes, and the bytes that they span."""
    first: dict[Buffer, int] = {}
    for index, each in enumerate(moves):
        for buffer in each.spills:
            first.setdefault(buffer, index)
    last = {buffer: liveness.uses[buffer][-1] for buffer in first}
    heirs = {
        line[0]: line[1] for line in lines if len(line) == 2 and last[line[0]] <= first[line[1]]
    }
    for line in (line for line in lines if line[0] not in heirs):
        end = max(last[buffer] for buffer in line)
        for buffer in line:
            first[buffer], last[buffer] = min(first[buffer], body.start), end

    space, homes, size = Space(1 << 60), dict[Buffer, int](), 0
    #: By size: homes that are empty until a step, each as that step and its offset.
    vacant: dict[int, list[tuple[int, int]]] = defaultdict(list)
    borrowed_until: dict[Buffer, int] = {}
    events = [(step, kind, b) for kind, at in enumerate((last, first)) for b, step in at.items()]
    for _, is_spill, buffer in polled(sorted(events, key=lambda event: event[:2])):
        own = vacant[buffer.bytes]
        if not is_spill and buffer in heirs:
            homes[heirs[buffer]] = homes[buffer]
            insort(own, (first[heirs[buffer]], homes[buffer]))
        elif not is_spill and buffer in borrowed_until:
            insort(own, (borrowed_until[buffer], homes[buffer]))
        elif not is_spill:
            space.give(homes[buffer], buffer.bytes)
        elif buffer in homes:
            own.remove((first[buffer], homes[buffer]))
        elif (at := bisect_left(own, (last[buffer], 0))) < len(own):
            borrowed_until[buffer], homes[buffer] = own.pop(at)
        else:
            homes[buffer] = space.take(buffer.bytes) or 0
            size = max(size, homes[buffer] + buffer.bytes)
    return homes, size
