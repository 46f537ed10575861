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
    into a wider matrix, aligned to 16 bytes.
    Those of one list share their shape and strides, as do keys with values.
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
        shape, key_shape = self.queries[0].shape, self.keys[0].shape
        if shape[2] % HEAD_CHANNELS or not self.scale > 0 or min(self.window) < 1:
            raise ValueError(
                f"attention needs heads of {HEAD_CHANNELS}, and a positive scale and window; "
                f"got {shape[2]} channels, {self.scale} and {self.window}"
            )
        if (
            key_shape[1:] != shape[1:]
            or (len(self.queries), len(self.keys)) != (len(self.outputs), len(self.values))
            or any(frame.shape != shape for frame in (*self.queries, *self.outputs))
            or any(frame.shape != key_shape for frame in (*self.keys, *self.values))
        ):
            raise ValueError(
                "outputs must be shaped as the queries are, and values as the keys, "
                f"all with {shape[1]} columns of {shape[2]} channels"
            )
        held = len(self.keys), key_shape[0]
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

    def check(self) -> None:
        width, hidden = self.x.shape[1], len(self.gate)
        if any(m.shape != (hidden, width) for m in (self.gate, self.up, self.down.T)):
            raise ValueError(f"gate, up and down's transpose must all be {hidden} x {width}")
        for vector in (self.gain, self.scale, self.shift):
            if vector is not None and (vector.numel() != width or not vector.is_contiguous()):
                raise ValueError(f"a gain, scale or shift must be {width} contiguous values")
