"""What a network is, as data: a few kinds of stage, each making one sequence of frames.

A stage names its inputs by their index in the program, and its weights by their layer's name.
Time is causal: output frame 0 comes from input frame 0 alone, and resampling in time maps
``n + 1`` frames to ``2n + 1`` or back.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..kernels_native._frames import NormShape, ValueMap

History = Literal["zero", "replicate"]


@dataclass(frozen=True)
class Norm:
    shape: NormShape
    #: Holds the gain and shift.
    layer: str


@dataclass(frozen=True)
class Input:
    channels: int
    values: ValueMap = ValueMap()  # noqa: RUF009
    #: With 3, each pixel carries its 3x3 neighbourhood as channels.
    taps: int = 1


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
    """A 1x1 layer over another stage, summed as extra depth."""

    source: int
    layer: str


@dataclass(frozen=True)
class Conv:
    """``convolve(norm(source)) + residual``, zero-padded in space."""

    source: int
    #: Their outputs are laid end to end; those past ``channels * split`` are not used.
    layers: tuple[str, ...]
    channels: int
    kernel: tuple[int, int, int]
    #: In time and in space.
    stride: tuple[int, int] = (1, 1)
    #: Zeros before and after the rows, and the columns.
    padding: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (0, 0))
    #: What lies before the first frame.
    history: History = "zero"
    norm: Norm | None = None
    residual: int | None = None
    #: "pass": frame 0 comes through unchanged. "detach": and later frames see zeros in its place.
    first_frame: Literal["convolve", "pass", "detach"] = "convolve"
    #: With 2, the halves of the output channels become consecutive frames.
    split: int = 1

    # Set by rewrites.
    upsample: Upsample | None = None
    skip: Skip | None = None
    #: "unfolded": the 3x3 taps are in the input's channels. "taps": the time and column taps are
    #: in the output's channels, for the program's Output to add up.
    arrangement: Literal["plain", "unfolded", "taps"] = "plain"


@dataclass(frozen=True)
class Attention:
    """One head over each frame's pixels. The source's channels are query, key and value."""

    source: int
    channels: int


@dataclass(frozen=True)
class Output:
    source: int
    channels: int

    # Set when the source's arrangement is "taps".
    time_taps: int = 1
    column_taps: int = 1
    history: History = "zero"
    bias_layer: str | None = None


Stage = Input | Upsample | Conv | Attention


@dataclass(frozen=True)
class Program:
    """Stage 0 is the Input. A stage that the output does not depend on is never run."""

    stages: tuple[Stage, ...]
    output: Output

    @property
    def input(self) -> Input:
        first = self.stages[0]
        assert isinstance(first, Input)
        return first

    def sources(self, index: int) -> list[int]:
        stage = self.stages[index]
        if isinstance(stage, Input):
            return []
        if not isinstance(stage, Conv):
            return [stage.source]
        others = (stage.residual, stage.skip.source if stage.skip else None)
        return [stage.source, *(other for other in others if other is not None)]

    def live(self) -> list[int]:
        """The stages that run, in order."""
        wanted = {self.output.source}
        for index in reversed(range(len(self.stages))):
            if index in wanted:
                wanted.update(self.sources(index))
        return sorted(wanted)


class Size(NamedTuple):
    frames: int
    height: int
    width: int


def sizes(program: Program, size: Size) -> list[Size]:
    """Each stage's output size, for an input of ``size``."""
    found: list[Size] = []
    for stage in program.stages:
        if isinstance(stage, Input):
            found.append(size)
        elif isinstance(stage, Upsample):
            found.append(_upsampled(found[stage.source], stage))
        elif isinstance(stage, Attention):
            found.append(found[stage.source])
        else:
            frames, *sides = _upsampled(found[stage.source], stage.upsample)
            height, width = (
                (side + sum(padding) - taps) // stage.stride[1] + 1
                for side, padding, taps in zip(sides, stage.padding, stage.kernel[1:], strict=True)
            )
            found.append(Size((frames - 1) // stage.stride[0] * stage.split + 1, height, width))
    return found


def _upsampled(size: Size, upsample: Upsample | None) -> Size:
    if upsample is None:
        return size
    return Size((size.frames - 1) * upsample.frames + 1, 2 * size.height, 2 * size.width)
