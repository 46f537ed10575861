"""The self-test's cases for the quantized linear kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from . import _linear_launch, _linear_reference
from ._linear_job import FP8, Activation, Layer, Quantized, Residual
from ._variants import LINEAR_TILES, LinearTile

Random = Callable[..., Tensor]


def _codes(random: Random, dtype: torch.dtype, *size: int) -> Tensor:
    return (30 * random(*size)).clamp(-127, 127).to(dtype)


def _product(tile: LinearTile, random: Random, native: bool) -> Tensor:
    dtype = FP8 if tile.is_fp8 else torch.int8
    x = Quantized(_codes(random, dtype, 300, 784), random(300).float() / 30)
    layer = Layer(_codes(random, dtype, 328, 784), random(328).float() / 900, random(328))
    residual = Residual(random(300, 328), random(328))
    out = torch.full_like(residual.values, torch.nan)
    if native:
        _linear_launch.multiply(tile.backend, x, layer, residual, out)
    else:
        _linear_reference.multiply(x, layer, residual, out)
    return out


def _quantize(dtype: torch.dtype, random: Random, native: bool) -> Tensor:
    x = random(5, 2 * 2304).to(dtype)
    layer = Layer(_codes(random, torch.int8, 1, 2304), random(1).float(), group=256)
    out = Quantized(_codes(random, torch.int8, 5, 2304), random(5).float())
    (_linear_launch if native else _linear_reference).quantize(x, Activation("swiglu"), layer, out)
    return out.codes * out.scales[:, None]


def _dequantize(random: Random, native: bool) -> Tensor:
    layer = Layer(_codes(random, torch.int8, 5, 4160), random(5).float(), group=64)
    out = torch.full_like(layer.weight, torch.nan, dtype=torch.float16)
    (_linear_launch if native else _linear_reference).dequantize(layer, out)
    return out


CASES: dict[str, Callable[[Random, bool], Tensor]] = {
    **{tile.name: partial(_product, tile) for tile in LINEAR_TILES},
    "halo_linear_quantize": partial(_quantize, torch.float16),
    "halo_linear_quantize_any": partial(_quantize, torch.float32),
    "halo_linear_dequantize": _dequantize,
}
