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


class ChannelMap(NamedTuple):
    """Channel ``c`` is channel ``(start + c * step) // repeat`` of another, wrapping round."""

    start: int = 0
    step: int = 1
    repeat: int = 1


#: By phase in time, then by phase in space. Frame 0 is the last phase in time; a table with one
#: row more than there are phases so gives it a rule of its own.
ChannelMaps = tuple[tuple[ChannelMap, ...], ...]
#: Before and after the rows, and the columns.
Padding = tuple[tuple[int, int], tuple[int, int]]
#: "pass": frame 0 comes through unchanged. "detach": and later frames see zeros in its place.
FirstFrame = Literal["convolve", "pass", "detach"]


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
    """Doubles rows and columns, and may double time. Always folded into its consumer."""

    source: int
    channels: int
    time_factor: int = 1
    #: A 1x1 layer whose outputs are (row, column, time, channel); None repeats each pixel.
    expansion: str | None = None

    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def size(self, source: Size) -> Size:
        return Size((source.frames - 1) * self.time_factor + 1, 2 * source.height, 2 * source.width)

    def rows_read(self, rows: range) -> tuple[range, ...]:
        return (coarser(rows, 2),)

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        return (origin(frame, self.time_factor)[0],)

    def source_norm(self) -> Norm | None:
        return None


@dataclass(frozen=True)
class Skip:
    """A 1x1 layer over another stage, or a choice of its channels, summed as extra depth.

    The stage is at the resolution of the convolution's source.
    """

    source: int
    layer: str | None = None
    maps: ChannelMaps = ()
    #: The output frames that each of its frames serves.
    time_factor: int = 1


class Window(NamedTuple):
    """The taps of a convolution, and where they fall in space."""

    kernel: tuple[int, int, int]
    #: In time and in space.
    stride: tuple[int, int] = (1, 1)
    padding: Padding = ((0, 0), (0, 0))
    border: Border = "zero"


class TimeRule(NamedTuple):
    """Which frames a convolution's time taps fall on."""

    #: What lies before the first frame.
    history: History = "zero"
    #: How far the last time tap lies past the causal one. The clip's last frame is repeated.
    ahead: int = 0
    #: Where this leaves frame 0 in a run of its own, the clip starts afresh at frame 1.
    restart: Span | None = None
    first_frame: FirstFrame = "convolve"


class DepthToSpace(NamedTuple):
    """A convolution's outputs become this many consecutive frames, and a square of pixels."""

    time_factor: int = 1
    side: int = 1
    #: Which outputs go where; by default, consecutive runs of them go to consecutive frames.
    maps: ChannelMaps = ()


class Prologue(NamedTuple):
    """What is done to the source on its way in."""

    norm: Norm | None = None
    #: Set by a rewrite.
    upsample: Upsample | None = None

    @property
    def time_factor(self) -> int:
        return self.upsample.time_factor if self.upsample else 1


class Epilogue(NamedTuple):
    """What is added to the sums."""

    residual: int | None = None
    skip: Skip | None = None


@dataclass(frozen=True)
class Conv(StageBase):
    """``shuffle(convolve(prologue(source))) + epilogue``."""

    source: int
    #: Their outputs are laid end to end; any that the shuffle does not take are not used.
    layers: tuple[str, ...]
    channels: int
    window: Window
    time: TimeRule
    shuffle: DepthToSpace
    prologue: Prologue
    epilogue: Epilogue
    #: Set by rewrites. "unfolded": the 3x3 taps are in the input's channels (im2col). "taps": the
    #: time taps, and the column taps if the window has none left, are in the output's channels, for
    #: the Output to add.
    arrangement: Literal["plain", "unfolded", "taps"] = "plain"

    @property
    def scale(self) -> int:
        """The output rows that each row of sums becomes."""
        return 2 if self.prologue.upsample else self.shuffle.side

    def sources(self) -> tuple[int, ...]:
        residual, skip = self.epilogue
        added = () if residual is None else (residual,)
        return (*added, skip.source, self.source) if skip else (*added, self.source)

    def size(self, source: Size) -> Size:
        (kernel, stride, padding, _), upsample = self.window, self.prologue.upsample
        frames, *sides = upsample.size(source) if upsample else source
        height, width = (
            ((side + sum(zeros) - taps) // stride[1] + 1) * self.shuffle.side
            for side, zeros, taps in zip(sides, padding, kernel[1:], strict=True)
        )
        return Size((frames - 1) // stride[0] * self.shuffle.time_factor + 1, height, width)

    def rows_read(self, rows: range) -> tuple[range, ...]:
        residual = () if self.epilogue.residual is None else (rows,)
        skip = (coarser(rows, self.scale),) if self.epilogue.skip else ()
        return (*residual, *skip, self.source_rows(rows))

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        residual, skip = self.epilogue
        (last,) = self.tapped_frames(origin(frame, self.shuffle.time_factor)[0], 1, source_frames)
        return (
            *(() if residual is None else (frame,)),
            *((origin(frame, skip.time_factor)[0],) if skip else ()),
            origin(last or 0, self.prologue.time_factor)[0],
        )

    def source_norm(self) -> Norm | None:
        return self.prologue.norm

    def source_rows(self, rows: range) -> range:
        """The main source's rows under ``rows``, padding included."""
        if self.prologue.upsample:
            return range(rows.start // 2 - 1, rows.stop // 2 + 1)
        rows = coarser(rows, self.shuffle.side)
        step, top = self.window.stride[1], self.window.padding[0][0]
        return range(rows.start * step - top, (rows.stop - 1) * step - top + self.window.kernel[1])

    def tapped_frames(self, time: int, length: int, source_frames: int) -> list[int | None]:
        """The ``length`` frames that end with the last one read at ``time``, which is counted
        before the shuffle. The frames are counted after the upsample; None is zeros."""
        history, ahead, restart, _ = self.time
        total = 1 + (source_frames - 1) * self.prologue.time_factor
        frames = causal_window(time * self.window.stride[0] + ahead, length, history)
        first = int(bool(time and restart and len(restart.around(0, total)) == 1))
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
    time_factor: int = 1
    side: int = 1
    #: A cell's order is (channel, time, row, column); otherwise the channel comes last.
    channel_major: bool = True
    #: What shares frame 0's cell. With None that cell is one frame deep.
    history: History | None = "replicate"
    residual: int | None = None

    def sources(self) -> tuple[int, ...]:
        return (self.source,) if self.residual is None else (self.residual, self.source)

    def size(self, source: Size) -> Size:
        frames = (source.frames - 1) // self.time_factor + 1
        return Size(frames, source.height // self.side, source.width // self.side)

    def rows_read(self, rows: range) -> tuple[range, ...]:
        cells = finer(rows, self.side)
        return (cells,) if self.residual is None else (rows, cells)

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        last = frame * self.time_factor
        return (last,) if self.residual is None else (frame, last)

    def source_norm(self) -> Norm | None:
        return None


@dataclass(frozen=True)
class Modulate(StageBase):
    """``norm(source) * scale + shift``, where each pixel of ``by`` holds the scale, then the shift,
    for a cell of ``time_factor`` by ``side`` by ``side``."""

    source: int
    channels: int
    norm: Norm
    by: int
    time_factor: int = 1
    side: int = 1

    def sources(self) -> tuple[int, ...]:
        return self.by, self.source

    def size(self, source: Size) -> Size:
        return source

    def rows_read(self, rows: range) -> tuple[range, ...]:
        return coarser(rows, self.side), rows

    def frames_read(self, frame: int, source_frames: int) -> tuple[int, ...]:
        return origin(frame, self.time_factor)[0], frame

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
