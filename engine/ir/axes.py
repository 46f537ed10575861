"""Arithmetic on a clip's rows and frames.

Resampling in time leaves frame 0 single: a factor of 2 maps ``n + 1`` frames to ``2n + 1`` or back.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from ...kernels_native.util import ceil_div

#: What lies before a clip's first frame.
History = Literal["zero", "replicate"]


class Size(NamedTuple):
    frames: int
    height: int
    width: int


class Span(NamedTuple):
    """Runs of ``length`` frames after a ``first`` run, which by default takes what is left over."""

    length: int
    first: int = 0

    def around(self, frame: int, total: int) -> range:
        if frame < self.first:
            return range(min(self.first, total))
        start = frame - (frame - (self.first or total)) % self.length
        return range(max(start, 0), min(start + self.length, total))


WHOLE_CLIP = Span(1 << 40)


def coarser(rows: range, side: int) -> range:
    return range(rows.start // side, ceil_div(rows.stop, side))


def finer(rows: range, side: int) -> range:
    return range(rows.start * side, rows.stop * side)


def causal_window(last: int, length: int, history: History) -> list[int | None]:
    """The ``length`` frames that end with ``last``. None is a frame of zeros."""
    before = 0 if history == "replicate" else None
    return [time if time >= 0 else before for time in range(last - length + 1, last + 1)]


def origin(frame: int, factor: int) -> tuple[int, int]:
    """The frame that an expansion in time makes ``frame`` from, and which phase of it that is.
    Frame 0 is the last phase."""
    return divmod(frame + factor - 1, factor)
