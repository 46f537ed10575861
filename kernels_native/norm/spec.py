"""What a norm is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from ..conv import winograd
from ..util import Frames

Border = Literal["zero", "reflect", "replicate"]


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
    #: Above 1, each run of ``m + 2`` frames is put through Winograd's input transform.
    winograd_m: int = 1
    #: Rows and columns before the input; the output's size decides those after it.
    padding: tuple[int, int] = (0, 0)
    border: Border = "zero"
    #: The transform is along the columns of one input, whose width is a multiple of m. Column i of
    #: the ``m + 2`` outputs is made from as many padded columns, from ``m * i`` on.
    along_columns: bool = False
    #: Those of the filter that reads the outputs.
    winograd_points: winograd.Points = winograd.BALANCED
