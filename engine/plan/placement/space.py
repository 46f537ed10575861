"""A first-fit allocator of offsets."""

from __future__ import annotations

from bisect import bisect_left, insort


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

    def take_scattered(self, size: int) -> list[tuple[int, int]]:
        """Starts and sizes of ranges that add up to ``size``: one if it can, else the largest."""
        ranges = []
        while (start := self.take(size)) is None:
            largest = max(stop - start for start, stop in self.free)
            ranges.append((self.take(largest) or 0, largest))
            size -= largest
        return [*ranges, (start, size)]
