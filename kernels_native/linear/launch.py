"""Launches the quantized linear layer's kernels (csrc/linear/)."""

from __future__ import annotations

import torch
from torch import Tensor

from ..catalog import (
    DEQUANTIZE,
    LINEAR_TILE_ROWS,
    PIECE_COLUMNS,
    QUANTIZE_KERNELS,
    VARIANTS,
    LinearTile,
    linear_abi,
)
from ..log import warn_once
from ..runtime import DTYPE_CODES, address, card, launch, tensor_map
from ..util import ceil_div, round_up
from . import reference
from .gated_product import GatedProduct
from .spec import Activation, Layer, Linear, Operand, Quantized, Residual

#: Rows of the output that the tiles in flight stay within.
_BAND_ROWS = 2048
#: How far ahead of its own row a quantizing block has L2 fetch.
_PREFETCH_BYTES = 2 << 20
#: The mma kernel reaches a tile's rows by 32-bit offsets.
_MAX_WEIGHT_STRIDE = 1 << 23
_NO_MAPS = dict.fromkeys(
    ("input_map", "weight_map", "up_map", "side_input_map", "side_weight_map"), b""
)


def _announce_copy(what: str) -> None:
    warn_once(f"a linear layer copies {what}")


def _row_bytes(matrix: Tensor) -> int:
    return matrix.stride()[0] * matrix.element_size()


def is_aligned(matrix: Tensor, columns: int) -> bool:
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
    weight, scale, bias, group, input_scale, low_rank = layer
    rows, columns = weight.shape
    is_dense = columns <= weight.stride()[0] and _row_bytes(weight) < _MAX_WEIGHT_STRIDE
    if not (is_aligned(weight, 16 // weight.element_size()) and is_dense):
        _announce_copy("weight, whose rows are not aligned runs of 16")
        size = rows, round_up(columns * weight.element_size(), 16)
        weight = (
            weight.new_zeros(size, dtype=torch.int8).view(weight.dtype)[:, :columns].copy_(weight)
        )
    bias = None if bias is None else bias.contiguous()
    input_scale = None if input_scale is None else input_scale.float()
    return Layer(weight, scale.float().contiguous(), bias, group, input_scale, low_rank)


def quantize(x: Tensor, activation: Activation, layer: Layer, out: Quantized) -> None:
    rows, columns = out.codes.shape
    if x.stride(1) != 1 and x.shape[1] > 1:
        _announce_copy("x, whose last axis is not dense")
        x = x.contiguous()
    if activation.weight is None:
        product = GatedProduct.of(x, activation)
    else:
        product = GatedProduct(
            x, activation.weight.to(x.dtype).contiguous().as_strided(x.shape, (0, 1))
        )
    vectorised = product is not None and all(
        each.element_size() == 2 and is_aligned(each, 8) for each in product.matrices
    )
    if product is None or (product.head_dim and not vectorised):
        warn_once("a linear layer's input is gated on torch, because no kernel takes such a gate")
        reference.quantize(x, activation, layer, out)
        return
    params = linear_abi.QUANTIZE.pack(
        of=product.pack(),
        out=out.codes.data_ptr(),
        out_stride=_row_bytes(out.codes),
        scales=out.scales.data_ptr(),
        fp8_scale=address(layer.input_scale),
        rows=rows,
        columns=columns,
        dtype=DTYPE_CODES[x.dtype],
        group=layer.group,
        rows_ahead=_PREFETCH_BYTES // (2 * columns * len(product.matrices)),
        to_halves=out.codes.dtype == torch.float16,
        normalised=activation.weight is not None,
        eps=activation.eps,
    )
    variant = VARIANTS[QUANTIZE_KERNELS[layer.is_fp8, vectorised]]
    threads = min(round_up(ceil_div(columns, PIECE_COLUMNS), 32), variant.threads)
    launch(variant.name, x.device, (rows, 1, 1), params, threads=threads)


def multiply(
    tile: LinearTile,
    x: Quantized,
    layer: Layer,
    residual: Residual | None,
    out: Tensor,
    side: Tensor | None = None,
) -> None:
    """``layer`` is one that ``aligned`` returned."""
    added, gate = residual or (None, None)
    target = out
    if added is not None and (added.dtype != out.dtype or not is_aligned(added, 8)):
        _announce_copy("residual, which is not aligned runs of 8 in out's dtype")
        dtype = out.dtype if added.dtype == out.dtype else torch.float32
        target = added = _padded_like(out, dtype).copy_(added)
    elif not is_aligned(out, 8):
        _announce_copy("out, whose rows are not aligned runs of 8")
        target = _padded_like(out, out.dtype)
    gate = None if gate is None else gate.contiguous()
    launch_product(tile, x, layer, target, added, gate, side=side)
    if target is not out:
        out.copy_(target)


def _scale(layer: Linear | None) -> Tensor | None:
    return layer.scale if isinstance(layer, Layer) else None


def _map_arguments(matrix: Tensor, depth: int, box_rows: int) -> tuple[object, ...]:
    sizes, strides = (depth, len(matrix)), (_row_bytes(matrix),)
    return matrix.data_ptr(), sizes, strides, (128, box_rows), (1, 1), 1, 128


def launch_product(
    tile: LinearTile,
    x: Operand,
    layer: Linear,
    out: Tensor,
    added: Tensor | None = None,
    gate: Tensor | None = None,
    up: Linear | None = None,
    side: Tensor | None = None,
) -> None:
    """Takes aligned arguments. A SwiGLU tile takes ``up``, which is laid out as ``layer`` is.
    ``side`` is the first product of the layer's side path, and is contiguous."""
    matrix, row_scales = x if isinstance(x, Quantized) else (x, None)
    weight, scale, device = layer.weight, _scale(layer), out.device
    rows, columns = out.shape
    depth = round_up(weight.shape[1] * weight.element_size(), 16)
    is_wgmma = tile.instruction == "wgmma"
    cluster = 2 if is_wgmma and rows > LINEAR_TILE_ROWS else 1
    row_tiles = ceil_div(rows, cluster * LINEAR_TILE_ROWS)
    column_tiles = ceil_div(columns, tile.columns // (1 + tile.swiglu))
    blocks = cluster * row_tiles * column_tiles

    side_weight = None if side is None or layer.low_rank is None else layer.low_rank.up
    side_depth = 0 if side_weight is None else 2 * side_weight.shape[1]

    maps = {}
    if is_wgmma:
        blocks = min(blocks, card(device.index).multiprocessors // cluster * cluster)
        maps["input_map"] = _map_arguments(matrix, depth, LINEAR_TILE_ROWS)
        maps["weight_map"] = _map_arguments(weight, depth, tile.columns // 2)
        if up is not None:
            maps["up_map"] = _map_arguments(up.weight, depth, tile.columns // 2)
        if side is not None and side_weight is not None:
            maps["side_input_map"] = _map_arguments(side, side_depth, LINEAR_TILE_ROWS)
            maps["side_weight_map"] = _map_arguments(side_weight, side_depth, tile.columns // 2)
    params = linear_abi.LINEAR.pack(
        **_NO_MAPS | {name: tensor_map(*arguments) for name, arguments in maps.items()},
        input=matrix.data_ptr(),
        weight=weight.data_ptr(),
        out=out.data_ptr(),
        residual=address(added),
        input_stride=_row_bytes(matrix),
        weight_stride=_row_bytes(weight),
        out_stride=_row_bytes(out),
        residual_stride=0 if added is None else _row_bytes(added),
        row_scales=address(row_scales),
        weight_scales=address(scale),
        bias=address(layer.bias),
        gate=address(gate),
        up_weight=0 if up is None else up.weight.data_ptr(),
        up_bias=0 if up is None else address(up.bias),
        up_scales=address(_scale(up)),
        side_input=address(side),
        side_weight=address(side_weight),
        rows=rows,
        columns=columns,
        depth=depth,
        side_depth=side_depth,
        row_scale_step=0 if row_scales is None else row_scales.stride(0),
        weight_scale_step=scale is not None and scale.numel() > 1,
        out_dtype=DTYPE_CODES[out.dtype],
        bias_dtype=0 if layer.bias is None else DTYPE_CODES[layer.bias.dtype],
        gate_dtype=0 if gate is None else DTYPE_CODES[gate.dtype],
        row_tiles=row_tiles,
        column_tiles=column_tiles,
        band=_BAND_ROWS // (cluster * LINEAR_TILE_ROWS),
        cluster=cluster,
    )
    launch(
        tile.name,
        device,
        (blocks, 1, 1),
        params,
        shared_bytes=tile.shared_bytes,
        cluster=cluster,
        maps=[(linear_abi.LINEAR.offsets[name], arguments) for name, arguments in maps.items()],
    )


def dequantize(layer: Layer, out: Tensor) -> None:
    rows, columns = out.shape
    target = out if is_aligned(out, 8) else _padded_like(out, out.dtype)
    params = linear_abi.DEQUANTIZE.pack(
        weight=layer.weight.data_ptr(),
        out=target.data_ptr(),
        weight_stride=layer.weight.stride(0),
        out_stride=_row_bytes(target),
        scales=layer.scale.data_ptr(),
        columns=columns,
        scale_step=layer.scale.numel() > 1,
        dtype=DTYPE_CODES[out.dtype],
        group=layer.group,
    )
    grid = (rows, ceil_div(columns, PIECE_COLUMNS * DEQUANTIZE.threads), 1)
    launch(DEQUANTIZE.name, out.device, grid, params)
    if target is not out:
        out.copy_(target)
