"""Frames of tokens that take turns in a buffer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

# A frame of this many tokens is worth launches of its own, if that leaves out rows.
_LARGE_FRAME_TOKENS = 16_384


class Piece(NamedTuple):
    frames: range
    rows: range


class Ring(NamedTuple):
    #: ``[slots, rows, width, channels]``.
    slots: Tensor
    #: The clip's rows that a slot holds.
    rows: range

    def frame(self, frame: int, rows: range) -> Tensor:
        top = rows.start - self.rows.start
        return self.slots[frame % len(self.slots), top : top + len(rows)]

    def matrix(self, piece: Piece) -> Tensor:
        """``[tokens, channels]``."""
        first, top = piece.frames.start % len(self.slots), piece.rows.start - self.rows.start
        part = self.slots[first : first + len(piece.frames), top : top + len(piece.rows)]
        return part.view(-1, part.shape[3])


def pieces(frames: range, rows: range, *rings: Ring) -> Iterator[Piece]:
    """Covers these frames and rows, and perhaps more rows, with what is a matrix in every ring."""
    held, width = rings[0].rows, rings[0].slots.shape[2]
    if rows != held and len(rows) * width >= _LARGE_FRAME_TOKENS:
        yield from (Piece(range(frame, frame + 1), rows) for frame in frames)
        return
    while frames:
        count = min(len(ring.slots) - frames.start % len(ring.slots) for ring in rings)
        yield Piece(frames[:count], held)
        frames = frames[count:]
