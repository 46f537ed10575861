"""Lays out and packs a filter for the tensor-core kernels (csrc/conv/pack.cuh)."""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from torch import Tensor

from ..catalog import CONV_CHUNK, CONV_PACK, ConvTile, abi
from ..runtime import DTYPE_CODES, address, launch
from ..util import ceil_div
from .spec import FilterShape, FilterValues
from .tiles import Pipeline, Plane, pipeline, planes

#: F(2,3)'s filter transform: each packed row's own row of taps, and its PackTap's ``centre``.
_ROW_TRANSFORM = [(0, 0), (1, 1), (1, -1), (2, 0)]


class Layout(NamedTuple):
    """Offsets in bytes. A channel tile holds each input frame's taps by plane, then its skip."""

    tile: ConvTile
    pipeline: Pipeline
    channel_tiles: int
    chunks: int
    planes: tuple[tuple[Plane, int], ...]
    frame_pitch: int
    skip_offset: int
    tile_pitch: int
    affine_offset: int
    size: int


def packed_layout(shape: FilterShape, tile: ConvTile) -> Layout:
    channel_tiles = ceil_div(shape.out_channels, tile.channels)
    chunks, tap_bytes = ceil_div(shape.in_channels, CONV_CHUNK), 2 * CONV_CHUNK * tile.channels
    placed, frame_pitch = [], 0
    for plane in planes(shape):
        placed.append((plane, frame_pitch))
        frame_pitch += chunks * (plane.rows + tile.row_winograd) * plane.columns * tap_bytes
    skip_offset = shape.input_tile * frame_pitch
    tile_pitch = skip_offset + ceil_div(shape.skip_channels, CONV_CHUNK) * tap_bytes
    affine_offset = channel_tiles * tile_pitch
    return Layout(
        tile,
        pipeline(shape, tile),
        channel_tiles,
        chunks,
        tuple(placed),
        frame_pitch,
        skip_offset,
        tile_pitch,
        affine_offset,
        affine_offset + 4 * abi.CONV_AFFINE_ROWS * channel_tiles * tile.channels,
    )


def pack(shape: FilterShape, where: Layout, values: FilterValues, data: Tensor) -> None:
    bias = None if values.bias is None else values.bias.contiguous()
    rows = shape.transforms.filter if shape.winograd_m > 1 else ()
    params = abi.PACK.pack(
        sources=(
            _filter_source(shape, values.weight, where),
            b"" if values.skip is None else _skip_source(shape, values.skip, where),
        ),
        packed=data.data_ptr(),
        affine=data.data_ptr() + where.affine_offset,
        bias=address(bias),
        bias_rows=0 if bias is None else bias.numel() // bias.shape[-1],
        bias_dtype=0 if bias is None else DTYPE_CODES[bias.dtype],
        channels=shape.out_channels,
        tile_channels=where.tile.channels,
        tile_pitch=where.tile_pitch,
        transformed=shape.winograd_m > 1,
        transform=[entry for row in rows for entry in row],
        sum_factor=shape.factors.filter,
        bias_factor=shape.factors.bias,
        skip_ratio=shape.factors.skip / shape.factors.filter,
    )
    blocks = where.channel_tiles * where.tile.channels
    launch(CONV_PACK.name, data.device, (blocks, 1, 1), params)


@lru_cache(maxsize=1024)
def _taps(
    stride: tuple[int, int], where: Layout, row_stride: int, column_stride: int
) -> tuple[bytes, ...]:
    tap_bytes = 2 * CONV_CHUNK * where.tile.channels
    taps = []
    for plane, offset in where.planes:
        rows = _ROW_TRANSFORM if where.tile.row_winograd else [(r, 0) for r in range(plane.rows)]
        for index, (dx, (dy, centre)) in enumerate(product(range(plane.columns), rows)):
            row, column = plane.first_row + dy * stride[0], plane.first_column + dx * stride[1]
            taps.append(
                abi.PACK_TAP.pack(
                    offset=row * row_stride + column * column_stride,
                    packed_offset=offset + index * tap_bytes,
                    chunk_pitch=len(rows) * plane.columns * tap_bytes,
                    centre=centre,
                )
            )
    return tuple(taps)


def _filter_source(shape: FilterShape, weight: Tensor, where: Layout) -> bytes:
    out_stride, in_stride, time_stride, row_stride, column_stride = weight.stride()
    taps = _taps(shape.stride, where, row_stride, column_stride)
    return abi.PACK_SOURCE.pack(
        weights=weight.data_ptr(),
        out_stride=out_stride,
        in_stride=in_stride,
        time_stride=time_stride,
        row_stride=row_stride,
        channels=shape.in_channels,
        dtype=DTYPE_CODES[weight.dtype],
        packed_dtype=DTYPE_CODES[shape.dtype],
        taps=len(taps),
        time_taps=shape.kernel[0],
        input_tile=shape.input_tile,
        frame_pitch=where.frame_pitch,
        tap=taps,
    )


def _skip_source(shape: FilterShape, skip: Tensor, where: Layout) -> bytes:
    out_stride, in_stride = skip.stride()
    pitch = 2 * CONV_CHUNK * where.tile.channels
    tap = abi.PACK_TAP.pack(offset=0, packed_offset=where.skip_offset, chunk_pitch=pitch, centre=0)
    return abi.PACK_SOURCE.pack(
        weights=skip.data_ptr(),
        out_stride=out_stride,
        in_stride=in_stride,
        time_stride=0,
        row_stride=0,
        channels=shape.skip_channels,
        dtype=DTYPE_CODES[skip.dtype],
        packed_dtype=DTYPE_CODES[shape.skip_dtype],
        taps=1,
        time_taps=1,
        input_tile=1,
        frame_pitch=0,
        tap=[tap],
    )
