"""What a convolution is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..util import Frames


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
