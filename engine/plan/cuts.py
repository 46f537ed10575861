"""Where to cut bands, so that the convolutions' tiles are full.

A kernel computes whole tiles, and a card that is bound by its tensor cores pays for their empty
rows. A band's height decides that for the middle bands. The first and the last are ragged, since
the cuts are skewed, and there the place of the first cut decides. Each band also
costs every layer a launch.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy

from ...kernels_native.catalog import CONV_TILE_COLUMNS
from ...kernels_native.conv import ConvConfig, TiledConv
from ...kernels_native.util import ceil_div
from ..ir import Conv, Program, Size, Target, lowest_size, sizes
from .tiling import Tiling, cut_bands

# A frame this many times as tall as the real one, whose first cut no skew takes past its end.
_TALL = 64


def tile_rows(config: ConvConfig) -> int:
    return config.tile.rows if isinstance(config, TiledConv) else 1


def row_work(config: ConvConfig) -> int:
    """A job's multiply-adds for each pixel of a row."""
    shape = config.shape
    taps = shape.input_tile * shape.kernel[1] * shape.kernel[2]
    return (shape.in_channels * taps + shape.skip_channels * shape.winograd_m) * shape.out_channels


def tail_work(config: ConvConfig, multiprocessors: int) -> int:
    """What the card could have done in a launch's last wave of tiles, which is half empty."""
    if not isinstance(config, TiledConv):
        return 0
    tile = config.tile
    outputs = multiprocessors // 2 * tile.rows * CONV_TILE_COLUMNS * tile.channels
    return outputs * row_work(config) // config.shape.out_channels


class Cut(NamedTuple):
    """At the lowest resolution. Of two cuts, the lesser is the better."""

    #: In multiply-adds, of the layers that are cut, with empty rows and idle multiprocessors.
    work: int
    bands: int
    first_rows: int
    band_rows: int


class Cutter:
    def __init__(self, program: Program, size: Size, target: Target) -> None:
        found, self.height = sizes(program, size), lowest_size(program, size).height
        tall = size._replace(height=_TALL * size.height)
        half = lowest_size(program, tall).height // 2
        stages = cut_bands(program, sizes(program, tall), Tiling(4, half + 1, first_rows=half))
        layers = []
        for index, bands in stages.items():
            if bands.last and isinstance(conv := program.stages[index], Conv):
                config, (frames, height, width) = target.convolution(program, conv), found[index]
                if frames == 1 and config.is_native:
                    config = target.backend.convolution(replace(config.shape, winograd_m=1))
                work = frames * width * conv.scale * row_work(config) // config.shape.winograd_m
                scale = round(height / self.height)
                lead = bands.edges[1] - scale * half
                tail = ceil_div(frames, 4) * tail_work(config, target.backend.card.multiprocessors)
                layers.append((scale, lead, height, conv.scale, tile_rows(config), work, tail))
        #: Each has a row for every layer.
        self._columns = numpy.array(layers, numpy.int64).reshape(-1, 7).T[:, :, None, None]

    def best(self, band_rows: int, firsts: range) -> Cut:
        """Among these places for the first cut."""
        scale, lead, height, phases, tile, work, tail = self._columns
        cuts = numpy.array(firsts)[:, None] + numpy.arange(0, self.height, band_rows)
        edges = numpy.minimum(scale * cuts + lead, height)
        ends = numpy.broadcast_to(height, (len(height), len(firsts), 1))
        rows = numpy.diff(edges, prepend=0, append=ends) // phases
        totals = (work * tile * -(-rows // tile) + tail * (rows > 0)).sum((0, 2)).tolist()
        counts = (1 + (cuts < self.height).sum(1)).tolist()
        return Cut(*min(zip(totals, counts, firsts, strict=True)), band_rows)

    def worthwhile(self, heights: Iterable[int]) -> list[Cut]:
        """Tallest first. Left out is any height that does more work than a thinner one."""
        kept: list[Cut] = []
        for rows in sorted(heights):
            cut = self.best(rows, range(1, rows))
            if not kept or cut.work <= kept[-1].work:
                kept.append(cut)
        return kept[::-1]
