"""The frame-level operations that the engine and the public ops are both built on.

A frame is an ``[H, W, C]`` tensor with contiguous channels. An operation takes lists of frames,
so a temporal halo is just two more entries, wherever they lie. ``None`` is a frame of zeros as an
input, and a frame that nobody wants as an output.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Frames = Sequence["Tensor | None"]
Border = Literal["zero", "reflect", "replicate"]


@dataclass(frozen=True)
class FilterShape:
    """All about a packed filter that can be known without its values."""

    backend: str
    in_channels: int
    out_channels: int
    #: Taps along time, rows and columns.
    kernel: tuple[int, int, int]
    dtype: torch.dtype
    stride: tuple[int, int] = (1, 1)
    #: Output frames a job makes: 1 is direct, 2 is Winograd F(2,3), 4 is F(4,3).
    frames: int = 1
    #: A 1x1 filter over a second input, added in as extra depth.
    skip_channels: int = 0
    skip_dtype: torch.dtype = torch.float16
    half_accumulate: bool = False

    @property
    def slices(self) -> int:
        """The input frames a job takes."""
        return self.kernel[0] + self.frames - 1


class FilterValues(NamedTuple):
    #: ``[out, in, time, rows, columns]``.
    weight: Tensor
    #: ``[out]``; or ``[4, out]``, the last three being what it changes by on a job's edge row,
    #: on its edge column, and where they meet.
    bias: Tensor | None = None
    #: ``[out, skip_channels]``.
    skip: Tensor | None = None


class Filter(NamedTuple):
    shape: FilterShape
    #: Bytes, in the form that ``shape.backend`` reads.
    data: Tensor


class ConvJob(NamedTuple):
    """``filter.shape.frames`` output frames. The jobs of one call differ only in where they lie."""

    filter: Filter
    inputs: Frames
    outputs: Frames
    #: Rows and columns of zeros before the input; the output's size decides those after it.
    padding: tuple[int, int]
    residuals: Frames = ()
    skips: Frames = ()
    #: Where each output's partial statistics go: fp32 ``[C / 4, slots, 2]``.
    partials: Frames = ()
    #: The output row and column where the bias differs. The row may lie outside a band.
    edge: tuple[int, int] = (-1, -1)


@dataclass(frozen=True)
class NormShape:
    kind: Literal["none", "group", "rms"]
    silu: bool = False
    groups: int = 1
    eps: float = 0.0
    #: The least that an RMS norm's root mean square counts as.
    floor: float = 0.0

    def in_quads(self, channels: int) -> bool:
        """Whether every aligned four channels share their statistics, as the fused forms need."""
        return self.kind != "group" or channels // self.groups % 4 == 0

    def units(self, channels: int) -> int:
        """The runs of channels that partial statistics are kept for."""
        return channels // 4 if self.in_quads(channels) else channels


class NormJob(NamedTuple):
    shape: NormShape
    inputs: Frames
    outputs: Frames
    #: Contiguous fp32 ``[C]``.
    gain: Tensor | None = None
    shift: Tensor | None = None
    #: For a group norm, each input's contiguous fp32 ``[groups, 2]`` of mean and 1 / deviation.
    stats: Frames = ()
    #: Above 1, each run of ``frames + 2`` frames is put through Winograd's input transform.
    frames: int = 1
    #: Rows and columns before the input; the output's size decides those after it.
    padding: tuple[int, int] = (0, 0)
    border: Border = "zero"


class ValueMap(NamedTuple):
    """``clamp(x * scale + offset, low, high)``."""

    scale: float = 1.0
    offset: float = 0.0
    low: float = float("-inf")
    high: float = float("inf")


class IngestJob(NamedTuple):
    """Makes frames of a clip in the host's form, zero-padding their channels."""

    #: ``[frames, H, W, C]``, with any strides.
    clip: Tensor
    outputs: Sequence[Tensor]
    #: With 3, an output's channels are (tap row, tap column, channel) around each pixel.
    taps: int
    values: ValueMap
    #: The row of ``clip`` under the outputs' first row.
    top: int = 0


class EmitJob(NamedTuple):
    """Sums a thin convolution's taps into finished frames."""

    #: For each output frame, the frames under its time taps. Their channels are ordered
    #: (time tap, column tap, output channel).
    inputs: Sequence[Frames]
    #: ``[frames, H, W, C]``, with any strides.
    out: Tensor
    column_taps: int
    bias: Tensor | None
    values: ValueMap
    #: One int32, set when a sum is infinite or NaN.
    not_finite: Tensor


def first_frame(frames: Frames) -> Tensor:
    return next(frame for frame in frames if frame is not None)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
