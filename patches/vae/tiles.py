"""Overlapping tiles and their cross-fades, for a call whose exact plan does not fit.

Tiles are cut in space only, and all have one size, so that one plan runs them all. They are never
smaller, and never overlap less, than those of VAE Decode (Tiled) as it comes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.execute import Destination, into
from ...engine.ir import Program, Size, output_size
from ...engine.kinds import Problem
from ...kernels_native.frame_io import ValueMap
from ...kernels_native.util import ceil_div

# In the picture's pixels.
SMALLEST_SIDE = 512
OVERLAP = 128

# A side that every network's strides divide.
_LARGE_SIDE = 1 << 12


@dataclass(frozen=True)
class Axis:
    """Tiles along the rows or the columns. A cell is one of the latent's pixels."""

    cells: int
    count: int
    tile_cells: int
    fade_cells: int
    #: A cell's side in the input and in the output.
    input_scale: int
    output_scale: int
    #: Input pixels past the last whole cell. Each tile takes as many, to keep the same size.
    leftover: int

    @property
    def input_length(self) -> int:
        return self.tile_cells * self.input_scale + self.leftover

    def start(self, index: int) -> int:
        return index * (self.cells - self.tile_cells) // max(self.count - 1, 1)

    def reads(self, index: int) -> slice:
        first = self.start(index) * self.input_scale
        return slice(first, first + self.input_length)

    def writes(self, index: int) -> slice:
        first = self.start(index) * self.output_scale
        return slice(first, first + self.tile_cells * self.output_scale)

    def weights(self, index: int) -> Tensor:
        """For each output pixel of a tile. Neighbours' weights add up to one."""
        span = self.writes(index)
        centres = (torch.arange(span.start, span.stop, device="cpu") + 0.5) / self.output_scale
        return self._past_seam(index, centres) - self._past_seam(index + 1, centres)

    def _past_seam(self, index: int, centres: Tensor) -> Tensor:
        """Rises from 0 to 1 about the middle of a tile's overlap with the one before it. Smoothstep
        stays near 0 at a tile's edge, where the network saw padding in place of the picture."""
        if index in (0, self.count):
            return torch.full_like(centres, float(index == 0))
        seam = (self.start(index) + self.start(index - 1) + self.tile_cells) / 2
        share = ((centres - seam) / self.fade_cells + 0.5).clamp(0, 1)
        return share * share * (3 - 2 * share)


class Grid(NamedTuple):
    rows: Axis
    columns: Axis

    @property
    def tiles(self) -> int:
        return self.rows.count * self.columns.count

    @property
    def share(self) -> float:
        """A tile's part of the frame's area."""
        rows, columns = self
        return rows.tile_cells * columns.tile_cells / (rows.cells * columns.cells)

    def of_one_tile(self, problem: Problem) -> Problem:
        size = Size(problem.size.frames, self.rows.input_length, self.columns.input_length)
        return problem._replace(size=size)

    def __str__(self) -> str:
        height, width = (a.tile_cells * max(a.input_scale, a.output_scale) for a in self)
        return f"{self.tiles} tiles of {width}x{height}"

    def blend(
        self, clips: Tensor, result: Tensor, values: ValueMap
    ) -> Iterator[tuple[Tensor, Destination]]:
        """Each tile's input, and what adds its output to ``result``. Both are [N, T, H, W, C]."""
        rows, columns = self
        result.zero_()
        for i, j in itertools.product(range(rows.count), range(columns.count)):
            place = result[:, :, rows.writes(i), columns.writes(j)]
            weights = torch.outer(rows.weights(i), columns.weights(j)).unsqueeze(-1)
            yield clips[:, :, rows.reads(i), columns.reads(j)], _adding(place, weights, values)


def _adding(place: Tensor, weights: Tensor, values: ValueMap) -> Destination:
    weights = weights.to(place.device)

    def consume(clip: int, frames: range, rows: range, block: Tensor) -> None:
        band = slice(rows.start, rows.stop)
        place[clip, frames.start : frames.stop, band].addcmul_(block, weights[band])

    return into(place, values)._replace(consume=consume)


def grids(problem: Problem) -> list[Grid]:
    """Ever more tiles, each grid's smaller than those of all before it."""
    # A transformer has tiles of its own, or noise that they would change.
    if not isinstance(problem.program, Program):
        return []
    large = output_size(
        problem.program, problem.size._replace(height=_LARGE_SIDE, width=_LARGE_SIDE)
    )
    scales = max(_LARGE_SIDE // large.height, 1), max(large.height // _LARGE_SIDE, 1)
    output = output_size(problem.program, problem.size)
    rows = _axes(problem.size.height, output.height, *scales)
    columns = _axes(problem.size.width, output.width, *scales)
    found: list[Grid] = []
    every = map(Grid._make, itertools.product(rows, columns))
    for grid in sorted(every, key=lambda grid: (grid.tiles, grid.share)):
        if grid.share < (found[-1].share if found else 1):
            found.append(grid)
    return found


def _axes(input_side: int, output_side: int, input_scale: int, output_scale: int) -> list[Axis]:
    cells, pixels = output_side // output_scale, max(input_scale, output_scale)
    smallest, fade = ceil_div(SMALLEST_SIDE, pixels), ceil_div(OVERLAP, pixels)
    leftover = input_side - cells * input_scale
    axes: list[Axis] = []
    while not axes or axes[-1].tile_cells > smallest:
        count = len(axes) + 1
        tile = min(max(ceil_div(cells + (count - 1) * fade, count), smallest), cells)
        axes.append(Axis(cells, count, tile, fade, input_scale, output_scale, leftover))
    return axes
