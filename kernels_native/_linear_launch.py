"""Launches the quantized linear layer's kernels (csrc/linear/)."""

from __future__ import annotations

import logging
import struct
from functools import cache, lru_cache

import torch
from torch import Tensor

from . import _driver
from ._frames import ceil_div, round_up
from ._launch import DTYPE_CODES, address, card, launch
from ._linear_job import ACTIVATIONS, Activation, Layer, Quantized, Residual
from ._variants import LINEAR_TILE_ROWS, LINEAR_TILES, QUANTIZE_KERNELS, LinearTile

_QUANTIZE = struct.Struct("<3Q2q2Q6if4x")
_DEQUANTIZE = struct.Struct("<2Q2qQ4i")
_PRODUCT = struct.Struct("<128s128s4Q4q4Q11i52x")

_PIECE_COLUMNS = 64
_DEQUANTIZE_THREADS = 64
#: Rows of the output that the tiles in flight stay within.
_BAND_ROWS = 2048
#: How far ahead of its own row a quantizing block has L2 fetch.
_PREFETCH_BYTES = 2 << 20
#: The mma kernel reaches a tile's rows by 32-bit offsets.
_MAX_WEIGHT_STRIDE = 1 << 23
#: The wgmma kernel's column tables and barriers, and the alignment of its stages.
_WGMMA_EXTRA_BYTES = 4 * 2048 + 128 + 1024

_TILES = {(tile.backend, tile.is_fp8): tile for tile in LINEAR_TILES}


def tile_for(backend: str, is_fp8: bool) -> LinearTile:
    return _TILES[backend, is_fp8]


@cache
def _announce_copy(what: str) -> None:
    logging.getLogger(__name__).warning("Halo: a linear layer copies %s.", what)


def _row_bytes(matrix: Tensor) -> int:
    return matrix.stride()[0] * matrix.element_size()


def _is_aligned(matrix: Tensor, columns: int) -> bool:
    """Whether rows are dense, start on 16 bytes, and hold a multiple of ``columns``."""
    row_stride, column_stride = matrix.stride()
    return (
        column_stride == 1
        and matrix.shape[1] % columns == 0
        and (matrix.data_ptr() | row_stride * matrix.element_size()) % 16 == 0
    )


def _padded_like(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = matrix.shape
    return matrix.new_empty((rows, round_up(columns, 16)), dtype=dtype)[:, :columns]


def aligned(layer: Layer) -> Layer:
    """The layer with its parameters as the kernels read them; usually the very same tensors."""
    weight, scale, bias, group, input_scale = layer
    rows, columns = weight.shape
    if not (_is_aligned(weight, 16) and columns <= weight.stride()[0] < _MAX_WEIGHT_STRIDE):
        _announce_copy("weight, whose rows are not aligned runs of 16")
        padded = weight.new_zeros((rows, round_up(columns, 16)), dtype=torch.int8)
        weight = padded.view(weight.dtype)[:, :columns].copy_(weight)
    bias = None if bias is None else bias.contiguous()
    input_scale = None if input_scale is None else input_scale.float()
    return Layer(weight, scale.float().contiguous(), bias, group, input_scale)


def quantize(x: Tensor, activation: Activation, layer: Layer, out: Quantized) -> None:
    rows, columns = out.codes.shape
    if x.stride(1) != 1 and x.shape[1] > 1:
        _announce_copy("x, whose last axis is not dense")
        x = x.contiguous()
    norm_weight = None if activation.weight is None else activation.weight.to(x.dtype).contiguous()
    vectorised = (
        x.element_size() == 2
        and _is_aligned(x, 8 * activation.width)
        and address(norm_weight) % 16 == 0
    )
    params = _QUANTIZE.pack(
        x.data_ptr(),
        address(norm_weight),
        out.codes.data_ptr(),
        _row_bytes(x),
        out.codes.stride(0),
        out.scales.data_ptr(),
        address(layer.input_scale),
        rows,
        columns,
        DTYPE_CODES[x.dtype],
        ACTIVATIONS.index(activation.name),
        layer.group,
        _PREFETCH_BYTES // (2 * x.shape[1]),
        activation.eps,
    )
    name, limit = QUANTIZE_KERNELS[layer.is_fp8, vectorised], 512 if vectorised else 256
    threads = min(round_up(ceil_div(columns, _PIECE_COLUMNS), 32), limit)
    launch(name, x.device, (rows, 1, 1), threads, params)


@lru_cache(maxsize=4096)
def _matrix_map(start: int, rows: int, depth: int, stride: int, box_rows: int) -> bytes:
    return _driver.tensor_map(start, (depth, rows), (stride,), (128, box_rows), (1, 1), 1, 128)


def multiply(
    backend: str, x: Quantized, layer: Layer, residual: Residual | None, out: Tensor
) -> None:
    """``layer`` is one that ``aligned`` returned."""
    added, gate = residual or (None, None)
    target = out
    if added is not None and (added.dtype != out.dtype or not _is_aligned(added, 8)):
        _announce_copy("residual, which is not aligned runs of 8 in out's dtype")
        dtype = out.dtype if added.dtype == out.dtype else torch.float32
        target = added = _padded_like(out, dtype).copy_(added)
    elif not _is_aligned(out, 8):
        _announce_copy("out, whose rows are not aligned runs of 8")
        target = _padded_like(out, out.dtype)
    gate = None if gate is None else gate.contiguous()
    _launch_product(tile_for(backend, layer.is_fp8), x, layer, added, gate, target)
    if target is not out:
        out.copy_(target)


def _launch_product(
    tile: LinearTile,
    x: Quantized,
    layer: Layer,
    added: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    codes, weight, device = x.codes, layer.weight, out.device
    rows, columns = out.shape
    depth = round_up(weight.shape[1], 16)
    is_wgmma = tile.backend == "wgmma"
    cluster = 2 if is_wgmma and rows > LINEAR_TILE_ROWS else 1
    row_tiles = ceil_div(rows, cluster * LINEAR_TILE_ROWS)
    column_tiles = ceil_div(columns, tile.columns)
    blocks, threads = cluster * row_tiles * column_tiles, 256
    shared = tile.stages * tile.depth * (LINEAR_TILE_ROWS + tile.columns)
    maps = b"", b""
    if is_wgmma:
        maps = (
            _matrix_map(codes.data_ptr(), rows, depth, codes.stride(0), LINEAR_TILE_ROWS),
            _matrix_map(weight.data_ptr(), columns, depth, weight.stride(0), tile.columns // 2),
        )
        blocks = min(blocks, card(device.index).multiprocessors // cluster * cluster)
        threads, shared = 384, shared + _WGMMA_EXTRA_BYTES
    params = _PRODUCT.pack(
        *maps,
        codes.data_ptr(),
        weight.data_ptr(),
        out.data_ptr(),
        address(added),
        codes.stride(0),
        weight.stride(0),
        _row_bytes(out),
        0 if added is None else _row_bytes(added),
        x.scales.data_ptr(),
        layer.scale.data_ptr(),
        address(layer.bias),
        address(gate),
        rows,
        columns,
        depth,
        layer.scale.numel() > 1,
        DTYPE_CODES[out.dtype],
        0 if layer.bias is None else DTYPE_CODES[layer.bias.dtype],
        0 if gate is None else DTYPE_CODES[gate.dtype],
        row_tiles,
        column_tiles,
        _BAND_ROWS // (cluster * LINEAR_TILE_ROWS),
        cluster,
    )
    launch(tile.name, device, (blocks, 1, 1), threads, params, shared, cluster)


def dequantize(layer: Layer, out: Tensor) -> None:
    rows, columns = out.shape
    target = out if _is_aligned(out, 8) else _padded_like(out, out.dtype)
    params = _DEQUANTIZE.pack(
        layer.weight.data_ptr(),
        target.data_ptr(),
        layer.weight.stride(0),
        _row_bytes(target),
        layer.scale.data_ptr(),
        columns,
        layer.scale.numel() > 1,
        DTYPE_CODES[out.dtype],
        layer.group,
    )
    grid = (rows, ceil_div(columns, _PIECE_COLUMNS * _DEQUANTIZE_THREADS), 1)
    launch("halo_linear_dequantize", out.device, grid, _DEQUANTIZE_THREADS, params)
    if target is not out:
        out.copy_(target)
