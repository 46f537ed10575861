"""Ops on a quantized weight alone: dequantizing it, and undoing a tiled layout."""

from __future__ import annotations

import torch
from torch import Tensor

from ..linear import INT8_LINEAR, Layer, rotate
from ..log import warn_once
from ..util import on_device
from .checks import broadcast, check_dtype, check_no_overlap, check_out, check_out_dtype
from .linear_checks import as_floats, check_group, check_weight, checked_layer
from .linear_steps import kernels_for, kernels_rotate
from .registration import register

#: comfy-kitchen's ``weight_tiled`` layout stores a weight as contiguous tiles of this size.
_TILE_ROWS, _TILE_COLUMNS = 256, 64


def dequantize_int8_convrot_weight(
    weight: Tensor,
    weight_scale: Tensor,
    group_size: int,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """An int8 ConvRot ``[N, K]`` weight, scaled and rotated back. float32 unless told otherwise."""
    if weight.dtype != torch.int8:
        raise TypeError(f"weight must be int8, not {weight.dtype}")
    check_group("group_size", group_size)
    check_out_dtype(out, out_dtype)
    if out is None:
        result: Tensor = torch.ops.halo.dequantize_convrot(
            weight, weight_scale, group_size, out_dtype or torch.float32
        )
        return result
    torch.ops.halo.dequantize_convrot_out(weight, weight_scale, group_size, out)
    return out


def _varies_within_rows(scale: Tensor, weight: Tensor) -> bool:
    """``[N]`` is a scale for each row, even where it would also broadcast over a square weight."""
    return (
        scale.shape[-1:].numel() != 1
        and scale.shape != weight.shape[:1]
        and broadcast(scale.shape, weight.shape) == weight.shape
    )


def _dequantize(weight: Tensor, weight_scale: Tensor, group: int, out: Tensor) -> None:
    device = weight.device
    check_weight(weight, group)
    check_dtype("out", out.dtype)
    check_out(out, weight.shape, device)
    check_no_overlap(out, {"weight": weight, "weight_scale": weight_scale})
    if _varies_within_rows(weight_scale, weight):
        warn_once("a weight is dequantized by torch, because weight_scale varies within its rows")
        out.copy_(rotate(weight.float() * as_floats("weight_scale", weight_scale, device), group))
        return
    layer = checked_layer(Layer(weight, weight_scale, None, group), device)
    if out.numel():
        with on_device(device):
            kernels = kernels_for(device, layer) if kernels_rotate(group) else INT8_LINEAR.reference
            kernels.dequantize(kernels.prepare(layer), out)


def _untile(weight: Tensor, out: Tensor) -> None:
    if weight.dim() != 2 or weight.shape[0] % _TILE_ROWS or weight.shape[1] % _TILE_COLUMNS:
        raise ValueError(
            f"weight_tiled needs a weight of whole {_TILE_ROWS} x {_TILE_COLUMNS} tiles, "
            f"not {list(weight.shape)}"
        )
    warn_once("a linear layer copies a weight_tiled weight on every call, as the kernels read rows")
    down, across = weight.shape[0] // _TILE_ROWS, weight.shape[1] // _TILE_COLUMNS
    tiles = weight.reshape(down, across, _TILE_ROWS, _TILE_COLUMNS)
    out.view(down, _TILE_ROWS, across, _TILE_COLUMNS).copy_(tiles.transpose(1, 2))


register(
    "dequantize_convrot",
    "Tensor weight, Tensor weight_scale, int group",
    lambda weight, out_dtype, **_: weight.new_empty(weight.shape, dtype=out_dtype),
    _dequantize,
    allocation="ScalarType out_dtype",
)
# An op of its own, so that compiled code gives the notice too.
register("_untile_weight", "Tensor weight", lambda weight: weight.new_empty(weight.shape), _untile)
