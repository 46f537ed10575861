"""Between two turns of a loop, each temporal halo is copied to where the body expects it.

Then every turn has the same offsets, and so the same recorded launches. The copies are a parallel
move within the arena. They are put in an order in which none overwrites what another has still to
read, and a cycle is broken by parking some bytes in a gap.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...interrupts import poll
from ...ir import Buffer
from .loop import Heirs

# A move is made in parts only where a part is at least this share of the largest move.
_LEAST_PART = 8


class Move(NamedTuple):
    to: int
    start: int
    bytes: int


class Handover(NamedTuple):
    #: In order, within the arena.
    copies: list[Move]
    #: Then these buffers come back from their homes in RAM, to the offsets below.
    fetches: list[Buffer]
    #: Where the buffers lie when a turn starts.
    offsets: dict[Buffer, int]
    #: Before either, each buffer takes over its heir's home.
    heirs: Heirs


def handover(
    heirs: Heirs, before: dict[Buffer, int], after: dict[Buffer, int], arena_bytes: int
) -> Handover:
    """``before`` and ``after`` have the offsets of what is in the arena at the body's two ends."""
    offsets = {buffer: before[buffer] for buffer in heirs if buffer in before}
    moves = [Move(to, after[heirs[b]], b.bytes) for b, to in offsets.items() if heirs[b] in after]
    fetches = [buffer for buffer in offsets if heirs[buffer] not in after]
    return Handover(in_order(moves, arena_bytes), fetches, offsets, heirs)


def in_order(moves: list[Move], size: int) -> list[Move]:
    """Targets are disjoint, as are sources, and they leave some of ``size`` free."""
    settled = [(move.to, move.bytes) for move in moves if move.to == move.start]
    pending, copies = [move for move in moves if move.to != move.start], []
    least = max((move.bytes for move in moves), default=0) // _LEAST_PART
    while pending:
        poll()
        sources = [(move.start, move.bytes) for move in pending]
        free = _gaps(sources + settled, size)
        options = [(move, part) for move in pending for part in _clear_parts(move, free)]
        made = [(move, part) for move, part in options if part.bytes >= min(move.bytes, least)]
        if not made:
            targets = [(move.to, move.bytes) for move in pending]
            spare = _gaps(sources + targets + settled, size)
            options += _parking(pending, targets, max(spare, key=len, default=range(0)))
            made = [max(options, key=lambda option: option[1].bytes)]
        for move, part in dict(made).items():
            copies.append(part)
            pending.remove(move)
            skipped = part.start - move.start
            done = skipped + part.bytes
            rest = [
                Move(move.to, move.start, skipped),
                Move(move.to + skipped, part.to, part.bytes),
                Move(move.to + done, move.start + done, move.bytes - done),
            ]
            settled += [(each.to, each.bytes) for each in rest if each.to == each.start]
            pending += [each for each in rest if each.bytes and each.to != each.start]
    return copies


def _gaps(taken: Iterable[tuple[int, int]], size: int) -> list[range]:
    gaps, end = [], 0
    for start, length in (*sorted(taken), (size, 0)):
        if start > end:
            gaps.append(range(end, start))
        end = max(end, start + length)
    return gaps


def _clear_parts(move: Move, free: list[range]) -> Iterator[Move]:
    for gap in free:
        start, stop = max(gap.start, move.to), min(gap.stop, move.to + move.bytes)
        if start < stop:
            yield Move(start, move.start + start - move.to, stop - start)


def _parking(
    pending: list[Move], targets: list[tuple[int, int]], gap: range
) -> Iterator[tuple[Move, Move]]:
    """For each move that is in the way of one, as much of it as the gap holds."""
    for move in pending if gap else ():
        stop = move.start + move.bytes
        blocking = [max(to, move.start) for to, n in targets if to < stop and move.start < to + n]
        if blocking:
            start = max(move.start, min(*blocking, stop - len(gap)))
            yield move, Move(gap.start, start, min(stop - start, len(gap)))
