"""The two ways in which a transformer decodes a clip."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..ir import Size
from .stages import Attention, Embed, FeedForward, Head, Stage
from .tiles import Tiles


# Programs compare by identity: every call looks its program up in caches.
@dataclass(frozen=True, eq=False)
class TiledProgram:
    """Tiles are decoded apart, with attention over the whole of each, and then blended. A token is
    a cell of the latent, and its position is its centre, from -1 to 1 across the tile."""

    in_channels: int
    tiles: Tiles
    embed: Embed
    #: A layer whose weight's rows are further tokens of every tile, at position 0, and how many.
    registers: tuple[str, int]
    stages: tuple[Attention | FeedForward, ...]
    head: Head
    #: The dtypes of its 8-bit weights.
    quantized: tuple[torch.dtype, ...] = ()

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        return self.embed, *self.stages

    def output_size(self, size: Size) -> Size:
        return self.tiles.cut(size).picture


class Level(NamedTuple):
    """Stages on one grid of tokens. The first starts the stream, and the rest update it."""

    #: Its frames, and its rows and columns, for each of the level before. Frame 0 stays single.
    rate: int
    side: int
    stages: tuple[Stage, ...]

    @property
    def width(self) -> int:
        first = self.stages[0]
        cells = 1 if isinstance(first, Embed) else self.rate * self.side**2
        return first.linears[0].outputs // cells


@dataclass(frozen=True, eq=False)
class WindowedProgram:
    """Every attention has a window, so a token depends on a bounded part of the clip. Its position
    is its index."""

    in_channels: int
    levels: tuple[Level, ...]
    #: The last input frame is repeated this often. What that adds is cut before the last level.
    repeats: int
    head: Head
    quantized: tuple[torch.dtype, ...] = ()

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        return tuple(stage for level in self.levels for stage in level.stages)

    def grids(self, size: Size) -> list[Size]:
        grids, grid, cut = [], size._replace(frames=size.frames + self.repeats), self.repeats
        for rate, side, _ in self.levels:
            grid = Size(1 + (grid.frames - 1) * rate, grid.height * side, grid.width * side)
            grids.append(grid)
            cut *= rate
        return [*grids[:-1], grid._replace(frames=grid.frames - cut)]

    def output_size(self, size: Size) -> Size:
        frames, height, width = self.grids(size)[-1]
        return Size(frames, height * self.head.patch, width * self.head.patch)


TokenProgram = TiledProgram | WindowedProgram
