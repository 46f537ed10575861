"""Which convolution kernel a filter gets, and how it divides shared memory. Needs no GPU."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ..catalog import CONV_BOX_COLUMNS, CONV_CHUNK, CONV_TILE_COLUMNS, CONV_TILES, ConvTile, abi
from ..util import ceil_div, round_up
from .spec import FilterShape

MMA_SHARED_LIMIT = 99 * 1024
_WGMMA_SHARED_LIMIT = 227 * 1024
# A tile costs its channels plus this many, for reading its pixels again.
_TILE_OVERHEAD = 24


class Plane(NamedTuple):
    """The taps of a filter that fall on one parity of a strided input; stride 1 has one plane."""

    first_row: int
    first_column: int
    rows: int
    columns: int


class Pipeline(NamedTuple):
    pixel_stages: int
    pixel_stage_bytes: int
    weight_stages: int
    weight_stage_bytes: int
    shared_bytes: int


def planes(shape: FilterShape) -> list[Plane]:
    """The largest comes first."""
    (_, rows, columns), (step_y, step_x) = shape.kernel, shape.stride
    return [
        Plane(y, x, ceil_div(rows - y, step_y), ceil_div(columns - x, step_x))
        for y in range(min(step_y, rows))
        for x in range(min(step_x, columns))
    ]


def pipeline(shape: FilterShape, tile: ConvTile) -> Pipeline:
    plane = planes(shape)[0]
    pixels = (tile.rows + plane.rows - 1) * CONV_BOX_COLUMNS * 2 * CONV_CHUNK
    column = plane.rows * tile.channels * 2 * CONV_CHUNK
    if tile.backend == "mma":
        weights = plane.columns * column
        return Pipeline(2, pixels, 2, weights, 2 * (pixels + weights))

    pixels = round_up(pixels, 1024)
    reserved, most = abi.CONV_WGMMA_BYTES_BEFORE_STAGES, abi.CONV_WGMMA_MAX_STAGES
    room = _WGMMA_SHARED_LIMIT - reserved
    pixel_stages = min(max(3, round(room / (pixels + plane.columns * column) + 0.2)), most)
    weight_stages = min((room - pixel_stages * pixels) // column, most)
    used = reserved + pixel_stages * pixels + weight_stages * column
    return Pipeline(pixel_stages, pixels, weight_stages, column, used)


@cache
def choose_tile(shape: FilterShape) -> ConvTile:
    fitting = [
        tile
        for tile in CONV_TILES
        if (tile.backend, tile.frames, tile.half_accumulate)
        == (shape.backend, shape.frames, shape.half_accumulate)
        and (tile.backend != "mma" or pipeline(shape, tile).shared_bytes <= MMA_SHARED_LIMIT)
    ]
    return min(
        fitting,
        key=lambda t: ceil_div(shape.out_channels, t.channels) * (t.channels + _TILE_OVERHEAD),
    )


def stats_slots(shape: FilterShape, height: int, width: int) -> int:
    """The partial statistics a job leaves for each unit of channels: one a warp and tile."""
    tiles = ceil_div(height, choose_tile(shape).rows) * ceil_div(width, CONV_TILE_COLUMNS)
    return abi.CONV_TILE_WARPS * tiles
