"""What a convolution is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..catalog import ConvTile
from ..util import Frames
from .winograd import BALANCED, Points, Transforms, transforms


class Factors(NamedTuple):
    """What the filter's sum, the bias and the skip's sum are multiplied by, in fp32. With a skip,
    its factor is a power of two times the filter's."""

    filter: float = 1.0
    bias: float = 1.0
    skip: float = 1.0


@dataclass(frozen=True)
class FilterShape:
    """All about a packed filter that can be known without its values."""

    in_channels: int
    out_channels: int
    #: Taps along time, rows and columns.
    kernel: tuple[int, int, int]
    dtype: torch.dtype
    stride: tuple[int, int] = (1, 1)
    #: Output frames a job makes: 1 is direct, 2 is Winograd F(2,3), 4 is F(4,3).
    winograd_m: int = 1
    #: A 1x1 filter over a second input, added in as extra depth.
    skip_channels: int = 0
    skip_dtype: torch.dtype = torch.float16
    fp16_accumulate: bool = False
    winograd_points: Points = BALANCED
    factors: Factors = Factors()  # noqa: RUF009

    @property
    def input_tile(self) -> int:
        """The input frames a job takes."""
        return self.kernel[0] + self.winograd_m - 1

    @property
    def transforms(self) -> Transforms:
        return transforms(self.winograd_m, self.winograd_points)


class FilterValues(NamedTuple):
    #: ``[out, in, time, rows, columns]``.
    weight: Tensor
    #: ``[out]``; or ``[4, out]``, the last three being what it changes by on a job's edge row,
    #: on its edge column, and where they meet.
    bias: Tensor | None = None
    #: ``[out, skip_channels]``.
    skip: Tensor | None = None


class ConvProblem(NamedTuple):
    shape: FilterShape
    #: Whether the residual or the output is fp32.
    fp32_epilogue: bool = False
    #: One that a timing has chosen, in place of the usual one.
    tile: ConvTile | None = None


@dataclass(frozen=True)
class ConvConfig(ABC):
    """How one filter runs. It is chosen from the problem and the card, and kept in the plan."""

    shape: FilterShape
    #: Whether it is nothing but our own launches, which take frames wherever they lie.
    is_native: ClassVar[bool]

    @property
    @abstractmethod
    def packed_bytes(self) -> int: ...

    @abstractmethod
    def stats_slots(self, height: int, width: int) -> int:
        """The partial statistics that a job can leave for each four channels, if any."""

    @abstractmethod
    def transient_bytes(self, jobs: int, inputs: Sequence[int], out: Sequence[int]) -> int:
        """What a call takes from torch's allocator while it runs, given its frames' sizes."""

    @abstractmethod
    def pack(self, values: FilterValues, data: Tensor) -> None: ...

    @abstractmethod
    def convolve(self, jobs: Sequence[ConvJob]) -> None:
        """The jobs' filters have this configuration, but for their number of time taps."""


class Filter(NamedTuple):
    config: ConvConfig
    #: Bytes, as ``config`` packs them.
    data: Tensor

    @property
    def shape(self) -> FilterShape:
        return self.config.shape


class ConvJob(NamedTuple):
    """The filter's m output frames. The jobs of one call differ only in where they lie."""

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
