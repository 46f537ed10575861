"""What the ops at a network's input and output are given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..util import Frames


class ValueMap(NamedTuple):
    """``clamp(x * scale + offset, low, high)``."""

    scale: float = 1.0
    offset: float = 0.0
    low: float = float("-inf")
    high: float = float("inf")


class IngestJob(NamedTuple):
    """Makes frames of a clip in ComfyUI's layout, zero-padding their channels."""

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
