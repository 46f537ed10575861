"""Which convolution kernel a filter gets, and how it divides shared memory. Needs no GPU."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..catalog import CONV_TILE_COLUMNS, CONV_TILES, ConvTile, abi
from ..util import ceil_div, round_up
from .spec import FilterShape

#: A GeForce card's. Cards with more get the same tiles, which are the ones that were measured.
MMA_SHARED_LIMIT = 99 * 1024
_WGMMA_SHARED_LIMIT = 227 * 1024
# A tile costs its channels plus this many, for reading its pixels again.
_TILE_OVERHEAD = {"wgmma": 24, "mma": 8}
# A narrow layer spends more of its time in the epilogue, and may want another tile than a wide one.
_TIMED_WIDTHS = (128, 384)
#: Those that stand for a video VAE's layers, whatever its family.
TIMED_LAYERS = tuple(
    FilterShape(width, width, (3, 3, 3), torch.float16, winograd_m=4) for width in _TIMED_WIDTHS
)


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
    box_columns = CONV_TILE_COLUMNS + tile.tap_columns - 1
    pixels = (tile.rows + plane.rows - 1) * box_columns * 2 * tile.depth
    column = (plane.rows + tile.row_winograd) * tile.channels * 2 * tile.depth
    if tile.instruction == "mma":
        weights = plane.columns * column
        stages = max(2, min(tile.stages, MMA_SHARED_LIMIT // (pixels + weights)))
        return Pipeline(stages, pixels, stages, weights, stages * (pixels + weights))

    pixels = round_up(pixels, 1024)
    reserved = abi.CONV_WGMMA_BYTES_BEFORE_STAGES + tile.parked_bytes
    most = abi.CONV_WGMMA_MAX_STAGES
    room = _WGMMA_SHARED_LIMIT - reserved
    pixel_stages = min(max(3, round(room / (pixels + plane.columns * column) + 0.2)), most)
    weight_stages = min((room - pixel_stages * pixels) // column, most)
    used = reserved + pixel_stages * pixels + weight_stages * column
    return Pipeline(pixel_stages, pixels, weight_stages, column, used)


def takes(tile: ConvTile, shape: FilterShape, shared_bytes: int) -> bool:
    """Whether a tile can run a filter, on a card with this much shared memory for a block."""
    if (tile.winograd_m, tile.fp16_accumulate) != (shape.winograd_m, shape.fp16_accumulate):
        return False
    if tile.instruction != "mma":
        return True
    if tile.winograd_m > 1 and shape.kernel[2] != tile.tap_columns:
        return False
    return pipeline(shape, tile).shared_bytes <= min(shared_bytes, MMA_SHARED_LIMIT)


def choices(instruction: str, shape: FilterShape, shared_bytes: int) -> list[ConvTile]:
    """The tiles that can run a filter. The first is the cheapest, and the usual one."""
    fitting = [
        tile
        for tile in CONV_TILES
        if tile.instruction == instruction and takes(tile, shape, shared_bytes)
    ]
    more = _TILE_OVERHEAD[instruction]
    return sorted(
        fitting, key=lambda t: ceil_div(shape.out_channels, t.channels) * (t.channels + more)
    )


def choose_tile(instruction: str, shape: FilterShape, shared_bytes: int) -> ConvTile:
    return choices(instruction, shape, shared_bytes)[0]


def timed_as(shape: FilterShape) -> FilterShape | None:
    """The layer whose timing chooses this one's tile. Only F(4,3) takes long enough to need one."""
    if shape.winograd_m != 4:
        return None
    width = _TIMED_WIDTHS[shape.in_channels > _TIMED_WIDTHS[0]]
    sums = shape.fp16_accumulate
    return FilterShape(width, width, shape.kernel, shape.dtype, winograd_m=4, fp16_accumulate=sums)
