"""Which convolution kernel a filter gets, and how it divides shared memory. Needs no GPU."""

from __future__ import annotations

from typing import NamedTuple

from ..catalog import CONV_BOX_COLUMNS, CONV_CHUNK, CONV_TILES, ConvTile, abi
from ..util import ceil_div, round_up
from .spec import FilterShape

#: A GeForce card's. Cards with more get the same tiles, which are the ones that were measured.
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
    if tile.instruction == "mma":
        weights = plane.columns * column
        return Pipeline(2, pixels, 2, weights, 2 * (pixels + weights))

    pixels = round_up(pixels, 1024)
    reserved = abi.CONV_WGMMA_BYTES_BEFORE_STAGES + tile.parked_bytes
    most = abi.CONV_WGMMA_MAX_STAGES
    room = _WGMMA_SHARED_LIMIT - reserved
    pixel_stages = min(max(3, round(room / (pixels + plane.columns * column) + 0.2)), most)
    weight_stages = min((room - pixel_stages * pixels) // column, most)
    used = reserved + pixel_stages * pixels + weight_stages * column
    return Pipeline(pixel_stages, pixels, weight_stages, column, used)


def choose_tile(instruction: str, shape: FilterShape, shared_bytes: int) -> ConvTile:
    """The cheapest tile that fits a card with this much shared memory for a thread block."""
    limit = min(shared_bytes, MMA_SHARED_LIMIT)
    fitting = [
        tile
        for tile in CONV_TILES
        if (tile.instruction, tile.winograd_m, tile.fp16_accumulate)
        == (instruction, shape.winograd_m, shape.fp16_accumulate)
        and (instruction != "mma" or pipeline(shape, tile).shared_bytes <= limit)
    ]
    return min(
        fitting,
        key=lambda t: ceil_div(shape.out_channels, t.channels) * (t.channels + _TILE_OVERHEAD),
    )
