"""The kinds of stage, each making one sequence of frames from those of earlier stages.

A stage names its sources by their index in the program, and its weights by their layer's name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...kernels_native.frame_io import ValueMap
from ...kernels_native.norm import Border, NormShape
from .axes import History, Size, Span, causal_window, coarser, finer, origin


class Pick(NamedTuple):
    """Channel ``c`` is channel ``(start + c * step) // repeat`` of another, wrapping round."""

    start: int = 0
    step: int = 1
    repeat: int = 1


#: By phase in time, then by phase in space. Frame 0 is the last phase in time; a table with one
#: row more than there are phases so gives it a rule of its own.
Picks = tuple[tuple[Pick, ...], ...]


@dataclass(frozen=True)
class Norm:
    shape: NormShape
    #: Holds the gain and shift.
    layer: str | None = None
    #: The frames that share a group norm's statistics; None keeps each frame to itself.
    span: Span | None = None


class StageBase(ABC):
    """All that tiling and scheduling ask of a stage. One that lacks an answer cannot be made."""

    @abstractmethod
    def sources(self) -> tuple[int, ...]:
        """The stages that it reads, in the order in which they are scheduled. The main source is
        last, so that its frames are the freshest."""

    @abstractmethod
    def size(self, source: Size) -> Size:
        """Of its output, given its main source's."""

    @abstractmethod
    def rows_read(self, rows: range) -> tuple[range, ...]:
        """For each source, the rows under ``rows``, padding included."""

    @abstractmethod
    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        """For each source, the latest frame that ``frame`` reads, given the main one's length."""

    @abstractmethod
    def source_norm(self) -> Norm | None:
        """The norm that it applies to its main source."""


@dataclass(frozen=True)
class Input(StageBase):
    channels: int
    values: ValueMap = ValueMap()  # noqa: RUF009
    #: With 3, each pixel carries its 3x3 neighbourhood as channels (im2col).
    taps: int = 1
    #: Squares of this side become one pixel, whose channels are (channel, column, row).
    patch: int = 1

    def sources(self) -> tuple[int, ...]:
        return ()

    def size(self, source: Size) -> Size:
        return Size(source.frames, source.height // self.patch, source.width // self.patch)

    def rows_read(self, rows: range) -> tuple[range, ...]:
        return ()

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        return ()

    def source_norm(self) -> Norm | None:
        return None


@dataclass(frozen=True)
class Upsample(StageBase):
    """Doubles rows and columns, and time if ``frames`` is 2. Always folded into its consumer."""

    source: int
    channels: int
    frames: int = 1
    #: A 1x1 layer whose outputs are (row, column, time, channel); None repeats each pixel.
    expansion: str | None = None

    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def size(self, source: Size) -> Size:
        return Size((source.frames - 1) * self.frames + 1, 2 * source.height, 2 * source.width)

    def rows_read(self, rows: range) -> tuple[range, ...]:
        return (coarser(rows, 2),)

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        return (origin(frame, self.frames)[0],)

    def source_norm(self) -> Norm | None:
        return None


@dataclass(frozen=True)
class Skip:
    """A 1x1 layer over another stage, or a choice of its channels, summed as extra depth.

    The stage is at the resolution of the convolution's source.
    """

    source: int
    layer: str | None = None
    picks: Picks = ()
    #: The output frames that each of its frames serves.
    frames: int = 1


@dataclass(frozen=True)
class Conv(StageBase):
    """``convolve(norm(source)) + residual``."""

    source: int
    #: Their outputs are laid end to end; those past ``channels * split`` are not used.
    layers: tuple[str, ...]
    channels: int
    kernel: tuple[int, int, int]
    #: In time and in space.
    stride: tuple[int, int] = (1, 1)
    #: Before and after the rows, and the columns.
    padding: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (0, 0))
    border: Border = "zero"
    #: How far the last time tap lies past the causal one. The clip's last frame is repeated.
    ahead: int = 0
    #: Where this leaves frame 0 in a run of its own, the clip starts afresh at frame 1.
    restart: Span | None = None
    #: What lies before the first frame.
    history: History = "zero"
    norm: Norm | None = None
    residual: int | None = None
    #: "pass": frame 0 comes through unchanged. "detach": and later frames see zeros in its place.
    first_frame: Literal["convolve", "pass", "detach"] = "convolve"
    #: The layers' outputs become this many consecutive frames, and a square of pixels of this side.
    split: int = 1
    side: int = 1
    #: Which outputs go where; by default, consecutive runs of them go to consecutive frames.
    picks: Picks = ()
    skip: Skip | None = None

    # Set by rewrites.
    upsample: Upsample | None = None
    #: "unfolded": the 3x3 taps are in the input's channels (im2col). "taps": the time taps, and the
    #: column taps if ``kernel`` has none left, are in the output's channels, for the Output to add.
    arrangement: Literal["plain", "unfolded", "taps"] = "plain"

    @property
    def scale(self) -> int:
        """The output rows that each row of sums becomes."""
        return 2 if self.upsample else self.side

    def sources(self) -> tuple[int, ...]:
        residual = () if self.residual is None else (self.residual,)
        return (*residual, self.skip.source, self.source) if self.skip else (*residual, self.source)

    def size(self, source: Size) -> Size:
        frames, *sides = self.upsample.size(source) if self.upsample else source
        height, width = (
            ((side + sum(padding) - taps) // self.stride[1] + 1) * self.side
            for side, padding, taps in zip(sides, self.padding, self.kernel[1:], strict=True)
        )
        return Size((frames - 1) // self.stride[0] * self.split + 1, height, width)

    def rows_read(self, rows: range) -> tuple[range, ...]:
        residual = () if self.residual is None else (rows,)
        skip = (coarser(rows, self.scale),) if self.skip else ()
        return (*residual, *skip, self.source_rows(rows))

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        residual = () if self.residual is None else (frame,)
        skip = (origin(frame, self.skip.frames)[0],) if self.skip else ()
        (last,) = self.window(origin(frame, self.split)[0], 1, source_frames)
        return (
            *residual,
            *skip,
            origin(last or 0, self.upsample.frames if self.upsample else 1)[0],
        )

    def source_norm(self) -> Norm | None:
        return self.norm

    def source_rows(self, rows: range) -> range:
        """The main source's rows under ``rows``, padding included."""
        if self.upsample:
            return range(rows.start // 2 - 1, rows.stop // 2 + 1)
        rows = coarser(rows, self.side)
        step, top = self.stride[1], self.padding[0][0]
        return range(rows.start * step - top, (rows.stop - 1) * step - top + self.kernel[1])

    def window(self, time: int, length: int, source_frames: int) -> list[int | None]:
        """The ``length`` frames that end with the last one read at ``time``, which is counted
        before the split. The frames are counted after the upsample; None is zeros."""
        total = 1 + (source_frames - 1) * (self.upsample.frames if self.upsample else 1)
        frames = causal_window(time * self.stride[0] + self.ahead, length, self.history)
        first = int(bool(time and self.restart and len(self.restart.around(0, total)) == 1))
        return [frame if frame is None else min(max(frame, first), total - 1) for frame in frames]


@dataclass(frozen=True)
class Attention(StageBase):
    """One head over each frame's pixels. The source's channels are query, key and value."""

    source: int
    channels: int
    #: Over all frames' pixels together.
    whole_clip: bool = False

    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def size(self, source: Size) -> Size:
        return source

    def rows_read(self, rows: range) -> tuple[range, ...]:
        """Attention is at the lowest resolution, where ``rows`` are always all of them."""
        return (rows,)

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        return (source_frames - 1 if self.whole_clip else frame,)

    def source_norm(self) -> Norm | None:
        return None


@dataclass(frozen=True)
class Pool(StageBase):
    """Turns cells of pixels into channels, averages runs of those, and adds a residual."""

    source: int
    #: The first so many of ``groups`` runs are kept.
    channels: int
    groups: int
    #: A cell's size.
    frames: int = 1
    side: int = 1
    #: A cell's order is (channel, time, row, column); otherwise the channel comes last.
    channel_major: bool = True
    #: What shares frame 0's cell. With None that cell is one frame deep.
    history: History | None = "replicate"
    residual: int | None = None

    def sources(self) -> tuple[int, ...]:
        return (self.source,) if self.residual is None else (self.residual, self.source)

    def size(self, source: Size) -> Size:
        frames = (source.frames - 1) // self.frames + 1
        return Size(frames, source.height // self.side, source.width // self.side)

    def rows_read(self, rows: range) -> tuple[range, ...]:
        cells = finer(rows, self.side)
        return (cells,) if self.residual is None else (rows, cells)

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        last = frame * self.frames
        return (last,) if self.residual is None else (frame, last)

    def source_norm(self) -> Norm | None:
        return None


@dataclass(frozen=True)
class Modulate(StageBase):
    """``norm(source) * scale + shift``, where each pixel of ``by`` holds the scale, then the shift,
    for a cell of ``frames`` by ``side`` by ``side``."""

    source: int
    channels: int
    norm: Norm
    by: int
    frames: int = 1
    side: int = 1

    def sources(self) -> tuple[int, ...]:
        return self.by, self.source

    def size(self, source: Size) -> Size:
        return source

    def rows_read(self, rows: range) -> tuple[range, ...]:
        return coarser(rows, self.side), rows

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        return origin(frame, self.frames)[0], frame

    def source_norm(self) -> Norm | None:
        return self.norm


@dataclass(frozen=True)
class Output:
    source: int
    channels: int
    #: The inverse of an Input's.
    patch: int = 1

    # Set when the source's arrangement is "taps".
    time_taps: int = 1
    column_taps: int = 1
    history: History = "zero"
    bias_layer: str | None = None


Stage = Input | Upsample | Conv | Attention | Pool | Modulate
