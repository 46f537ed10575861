"""What the ops of a windowed transformer are asked to do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

HEAD_CHANNELS = 64


def window_start(position: int, length: int, window: int) -> int:
    """A window is centred, slides inward at the borders, and is cut to an axis shorter than it."""
    return max(min(position - window // 2, length - window), 0)


def reach(queries: range, length: int, window: int) -> range:
    """The keys that consecutive queries see, along an axis of ``length``."""
    last = window_start(queries[-1], length, window)
    return range(window_start(queries[0], length, window), min(last + window, length))


class NeighbourhoodJob(NamedTuple):
    """3-D neighbourhood attention for consecutive frames of a band of rows.

    Frames are ``[rows, width, heads * 64]`` of one dtype, as wide as the clip, and may be views
    into a wider matrix. Those of one list share their shape and strides, as do keys with values.
    Keys and values must cover the queries' ``reach``, and what lies beyond that is never read.
    """

    queries: Sequence[Tensor]
    keys: Sequence[Tensor]
    values: Sequence[Tensor]
    #: These may be the queries themselves.
    outputs: Sequence[Tensor]
    #: Frames, rows and columns.
    window: tuple[int, int, int]
    #: The whole clip's frames and rows.
    clip: tuple[int, int]
    #: The frame and row of the clip at which the queries begin, and at which the keys do.
    query_origin: tuple[int, int] = (0, 0)
    key_origin: tuple[int, int] = (0, 0)
    #: Of the scores. Positive.
    scale: float = HEAD_CHANNELS**-0.5

    def spans(self) -> list[tuple[range, int, int]]:
        """For frames, rows and columns: where the queries lie, the clip's length, the window."""
        rows, width, _ = self.queries[0].shape
        origins, counts = (*self.query_origin, 0), (len(self.queries), rows, width)
        axes = zip(origins, counts, (*self.clip, width), self.window, strict=True)
        return [(range(at, at + count), length, min(w, length)) for at, count, length, w in axes]

    def check(self) -> None:
        held = len(self.keys), self.keys[0].shape[0]
        for axis, span, at, count in zip(
            ("frames", "rows"), self.spans()[:2], self.key_origin, held, strict=True
        ):
            queries, length, _ = span
            if queries.start < 0 or queries.stop > length:
                raise ValueError(f"the queries' {axis}, {queries}, leave a clip of {length}")
            needed = reach(*span)
            if needed.start < at or needed.stop > at + count:
                raise ValueError(
                    f"the queries see the {axis} in {needed}, "
                    f"but the keys hold {range(at, at + count)}"
                )


class FeedForwardJob(NamedTuple):
    """``x += down(silu(gate(n)) * up(n))``, where ``n = rms_norm(x) * gain * (1 + scale) + shift``.

    The matrices have one dtype and contiguous rows. The vectors are contiguous, of any float dtype.
    """

    #: ``[tokens, width]``, with any row stride.
    x: Tensor
    gain: Tensor
    #: ``[hidden, width]`` twice, then ``[width, hidden]``, as ``torch.nn.Linear`` holds them.
    gate: Tensor
    up: Tensor
    down: Tensor
    eps: float = 1e-6
    scale: Tensor | None = None
    shift: Tensor | None = None
