"""Lays out and packs a filter for the tensor-core kernels (csrc/conv/pack.cuh)."""

from __future__ import annotations

import struct
from functools import cache, lru_cache
from typing import NamedTuple

from torch import Tensor

from . import _winograd
from ._conv_tiles import CHUNK, Pipeline, Plane, choose_tile, pipeline, planes
from ._frames import FilterShape, FilterValues, ceil_div
from ._launch import DTYPE_CODES, address, launch
from ._tape import pointers_in
from ._variants import ConvTile

_SOURCE = struct.Struct("<Q3q6iI" + "iII" * 9)
_PARAMS = struct.Struct(f"<{_SOURCE.size}s{_SOURCE.size}s3Q4iIi18f")
# Only the two destinations move with a tape.
_POINTERS = pointers_in(f"<{2 * _SOURCE.size}x2Q")
_AFFINE_ROWS = 5


class Layout(NamedTuple):
    """Offsets in bytes. Each channel tile holds its slices, plane by plane, and then its skip."""

    tile: ConvTile
    pipeline: Pipeline
    channel_tiles: int
    chunks: int
    planes: tuple[tuple[Plane, int], ...]
    slice_pitch: int
    skip_offset: int
    tile_pitch: int
    affine_offset: int
    size: int


@cache
def packed_layout(shape: FilterShape) -> Layout:
    tile = choose_tile(shape)
    channel_tiles = ceil_div(shape.out_channels, tile.channels)
    chunks, tap_bytes = ceil_div(shape.in_channels, CHUNK), 2 * CHUNK * tile.channels
    placed, slice_pitch = [], 0
    for plane in planes(shape):
        placed.append((plane, slice_pitch))
        slice_pitch += chunks * plane.rows * plane.columns * tap_bytes
    skip_offset = shape.slices * slice_pitch
    tile_pitch = skip_offset + ceil_div(shape.skip_channels, CHUNK) * tap_bytes
    affine_offset = channel_tiles * tile_pitch
    return Layout(
        tile,
        pipeline(shape, tile),
        channel_tiles,
        chunks,
        tuple(placed),
        slice_pitch,
        skip_offset,
        tile_pitch,
        affine_offset,
        affine_offset + 4 * _AFFINE_ROWS * channel_tiles * tile.channels,
    )


def pack(shape: FilterShape, values: FilterValues, data: Tensor) -> None:
    where = packed_layout(shape)
    bias = None if values.bias is None else values.bias.contiguous()
    rows = _winograd.transforms(shape.frames).filter if shape.frames > 1 else ()
    transform = [entry for row in rows for entry in row]
    params = _PARAMS.pack(
        _filter_source(shape, values.weight, where),
        b"" if values.skip is None else _skip_source(shape, values.skip, where),
        data.data_ptr(),
        data.data_ptr() + where.affine_offset,
        address(bias),
        *((0, 0) if bias is None else (bias.numel() // bias.shape[-1], DTYPE_CODES[bias.dtype])),
        shape.out_channels,
        where.tile.channels,
        where.tile_pitch,
        shape.frames > 1,
        *transform,
        *[0.0] * (18 - len(transform)),
    )
    blocks = where.channel_tiles * where.tile.channels
    launch("halo_conv_pack", data.device, (blocks, 1, 1), 256, params, pointers=_POINTERS)


@lru_cache(maxsize=1024)
def _taps(shape: FilterShape, row_stride: int, column_stride: int) -> tuple[int, ...]:
    """For each tap: where it is read, where it goes, and the pitch of its chunks."""
    where = packed_layout(shape)
    tap_bytes = 2 * CHUNK * where.tile.channels
    taps: list[int] = []
    for plane, offset in where.planes:
        for index in range(plane.rows * plane.columns):
            row = plane.first_row + index % plane.rows * shape.stride[0]
            column = plane.first_column + index // plane.rows * shape.stride[1]
            taps += (
                row * row_stride + column * column_stride,
                offset + index * tap_bytes,
                plane.rows * plane.columns * tap_bytes,
            )
    return tuple(taps)


def _filter_source(shape: FilterShape, weight: Tensor, where: Layout) -> bytes:
    *outer_strides, row_stride, column_stride = weight.stride()
    taps = _taps(shape, row_stride, column_stride)
    return _SOURCE.pack(
        weight.data_ptr(),
        *outer_strides,
        shape.in_channels,
        DTYPE_CODES[weight.dtype],
        DTYPE_CODES[shape.dtype],
        len(taps) // 3,
        shape.kernel[0],
        shape.slices,
        where.slice_pitch,
        *taps,
        *[0] * (27 - len(taps)),
    )


def _skip_source(shape: FilterShape, skip: Tensor, where: Layout) -> bytes:
    tap = (0, where.skip_offset, 2 * CHUNK * where.tile.channels)
    dtypes = DTYPE_CODES[skip.dtype], DTYPE_CODES[shape.skip_dtype]
    return _SOURCE.pack(
        skip.data_ptr(),
        *skip.stride(),
        0,
        shape.skip_channels,
        *dtypes,
        1,
        1,
        1,
        0,
        *tap,
        *[0] * 24,
    )
