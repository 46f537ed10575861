"""The two ways to run a filter: in tiles on the tensor cores, or by torch (cuDNN on a GPU)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from torch import Tensor

from ..catalog import CONV_TILE_COLUMNS, ConvTile
from ..util import ceil_div
from . import launch, packing, reference
from .spec import ConvConfig, ConvJob, FilterValues


@dataclass(frozen=True)
class TiledConv(ConvConfig):
    tile: ConvTile
    is_native = True

    def __str__(self) -> str:
        return str(self.tile)

    @cached_property
    def layout(self) -> packing.Layout:
        return packing.packed_layout(self.shape, self.tile)

    @property
    def packed_bytes(self) -> int:
        return self.layout.size

    def stats_slots(self, height: int, width: int) -> int:
        tiles = ceil_div(height, self.tile.rows) * ceil_div(width, CONV_TILE_COLUMNS)
        return self.tile.warps[0] * tiles

    def transient_bytes(self, jobs: int, inputs: Sequence[int], out: Sequence[int]) -> int:
        return 0

    def pack(self, values: FilterValues, data: Tensor) -> None:
        packing.pack(self.shape, self.layout, values, data)

    def convolve(self, jobs: Sequence[ConvJob]) -> None:
        launch.convolve(jobs, [cast(TiledConv, job.filter.config).layout for job in jobs])


@dataclass(frozen=True)
class TorchConv(ConvConfig):
    is_native = False

    def __str__(self) -> str:
        return "torch"

    @property
    def packed_bytes(self) -> int:
        return reference.packed_bytes(self.shape)

    def stats_slots(self, height: int, width: int) -> int:
        return 0

    def transient_bytes(self, jobs: int, inputs: Sequence[int], out: Sequence[int]) -> int:
        stacked = (jobs + self.shape.kernel[0]) * math.prod(inputs)
        return (stacked + 2 * jobs * math.prod(out)) * self.shape.dtype.itemsize

    def pack(self, values: FilterValues, data: Tensor) -> None:
        reference.pack(self.shape, values, data)

    def convolve(self, jobs: Sequence[ConvJob]) -> None:
        reference.convolve(jobs)
