"""What a network is, as data: a few kinds of stage, each making one sequence of frames.

A stage names its inputs by their index in the program, and its weights by their layer's name.
Resampling in time leaves frame 0 single: a factor of 2 maps ``n + 1`` frames to ``2n + 1`` or back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from ..kernels_native._frames import Border, NormShape, ValueMap

History = Literal["zero", "replicate"]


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


@dataclass(frozen=True)
class Input:
    channels: int
    values: ValueMap = ValueMap()  # noqa: RUF009
    #: With 3, each pixel carries its 3x3 neighbourhood as channels.
    taps: int = 1
    #: Squares of this side become one pixel, whose channels are (channel, column, row).
    patch: int = 1


@dataclass(frozen=True)
class Upsample:
    """Doubles rows and columns, and time if ``frames`` is 2. Always folded into its consumer."""

    source: int
    channels: int
    frames: int = 1
    #: A 1x1 layer whose outputs are (row, column, time, channel); None repeats each pixel.
    expansion: str | None = None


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
class Conv:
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
    #: "unfolded": the 3x3 taps are in the input's channels. "taps": the time taps, and the column
    #: taps if ``kernel`` has none left, are in the output's channels, for the Output to add up.
    arrangement: Literal["plain", "unfolded", "taps"] = "plain"

    @property
    def scale(self) -> int:
        """The output rows that each row of sums becomes."""
        return 2 if self.upsample else self.side


@dataclass(frozen=True)
class Attention:
    """One head over each frame's pixels. The source's channels are query, key and value."""

    source: int
    channels: int
    #: Over all frames' pixels together.
    whole_clip: bool = False


@dataclass(frozen=True)
class Pool:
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


@dataclass(frozen=True)
class Modulate:
    """``norm(source) * scale + shift``, where each pixel of ``by`` holds the scale, then the shift,
    for a cell of ``frames`` by ``side`` by ``side``."""

    source: int
    channels: int
    norm: Norm
    by: int
    frames: int = 1
    side: int = 1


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


@dataclass(frozen=True)
class Program:
    """Stage 0 is the Input. A stage that the output does not depend on is never run."""

    stages: tuple[Stage, ...]
    output: Output

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, because every call looks its program up in several caches."""
        return hash((self.stages, self.output))

    @property
    def input(self) -> Input:
        first = self.stages[0]
        assert isinstance(first, Input)
        return first

    def sources(self, index: int) -> list[int]:
        stage = self.stages[index]
        if isinstance(stage, Input):
            return []
        if isinstance(stage, Modulate):
            return [stage.source, stage.by]
        if not isinstance(stage, Conv | Pool):
            return [stage.source]
        skip = stage.skip if isinstance(stage, Conv) else None
        others = (stage.residual, skip.source if skip else None)
        return [stage.source, *(other for other in others if other is not None)]

    @cached_property
    def live(self) -> tuple[int, ...]:
        """The stages that run, in order."""
        wanted = {self.output.source}
        for index in reversed(range(len(self.stages))):
            if index in wanted:
                wanted.update(self.sources(index))
        return tuple(sorted(wanted))


def depth(stage: Stage | Output) -> int:
    """The channels of a stage's pixels, an end's patches included."""
    return stage.channels * (stage.patch**2 if isinstance(stage, Input | Output) else 1)


class Size(NamedTuple):
    frames: int
    height: int
    width: int


@lru_cache(maxsize=64)
def sizes(program: Program, size: Size) -> Sequence[Size]:
    """Each stage's output size, for an input of ``size``."""
    found: list[Size] = []
    for stage in program.stages:
        if isinstance(stage, Input):
            found.append(Size(size.frames, size.height // stage.patch, size.width // stage.patch))
        elif isinstance(stage, Pool):
            frames, *sides = found[stage.source]
            found.append(Size((frames - 1) // stage.frames + 1, *(n // stage.side for n in sides)))
        elif isinstance(stage, Upsample):
            found.append(_upsampled(found[stage.source], stage))
        elif isinstance(stage, Attention | Modulate):
            found.append(found[stage.source])
        else:
            frames, *sides = _upsampled(found[stage.source], stage.upsample)
            height, width = (
                ((side + sum(padding) - taps) // stage.stride[1] + 1) * stage.side
                for side, padding, taps in zip(sides, stage.padding, stage.kernel[1:], strict=True)
            )
            found.append(Size((frames - 1) // stage.stride[0] * stage.split + 1, height, width))
    return tuple(found)


def _upsampled(size: Size, upsample: Upsample | None) -> Size:
    if upsample is None:
        return size
    return Size((size.frames - 1) * upsample.frames + 1, 2 * size.height, 2 * size.width)


def lowest_size(program: Program, size: Size) -> Size:
    found = sizes(program, size)
    return Size(*map(min, zip(*(found[index] for index in program.live), strict=True)))


def output_size(program: Program, size: Size) -> Size:
    frames, height, width = sizes(program, size)[program.output.source]
    return Size(frames, height * program.output.patch, width * program.output.patch)
