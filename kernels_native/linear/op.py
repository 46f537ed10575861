"""Quantized linear layers, as dispatch sees them: int8 and fp8 are an op each."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..catalog import LINEAR_TILES, LinearTile, variants_in
from ..op import Kernels, Op
from . import launch, reference, selftest
from .spec import Activation, Layer, Quantized, Residual


@dataclass(frozen=True, eq=False)
class LinearKernels(Kernels):
    #: The GEMM's. The reference has none.
    tile: LinearTile | None = None

    def prepare(self, layer: Layer) -> Layer:
        """What the other methods take as ``layer``."""
        return launch.aligned(layer) if self.tile else layer

    def quantize(self, x: Tensor, activation: Activation, layer: Layer, out: Quantized) -> None:
        (launch if self.tile else reference).quantize(x, activation, layer, out)

    def multiply(self, x: Quantized, layer: Layer, residual: Residual | None, out: Tensor) -> None:
        if self.tile is None:
            reference.multiply(x, layer, residual, out)
        elif residual is None and _suits_scaled_mm(layer, out):
            _scaled_mm(x, layer, out)
        else:
            launch.multiply(self.tile, x, layer, residual, out)

    def dequantize(self, layer: Layer, out: Tensor) -> None:
        (launch if self.tile else reference).dequantize(layer, out)


def _suits_scaled_mm(layer: Layer, out: Tensor) -> bool:
    """Whether torch's fp8 product, which is faster than either of ours, takes the call."""
    return (
        layer.is_fp8
        and layer.scale.numel() == 1
        and (layer.weight.shape[0] | layer.weight.shape[1]) % 16 == 0
        and out.element_size() == 2
        and out.is_contiguous()
        and (out.data_ptr() | layer.scale.data_ptr()) % 16 == 0
        and (layer.bias is None or (layer.bias.dtype, layer.bias.data_ptr() % 16) == (out.dtype, 0))
    )


def _scaled_mm(x: Quantized, layer: Layer, out: Tensor) -> None:
    scales = x.scales[0], layer.scale.reshape(()) if layer.scale.dim() else layer.scale
    torch._scaled_mm(x.codes, layer.weight.T, *scales, layer.bias, None, out.dtype, out=out)


def _op(name: str, is_fp8: bool, passes: tuple[str, ...]) -> Op[LinearKernels]:
    tiles = [tile for tile in LINEAR_TILES if tile.is_fp8 == is_fp8]
    native = tuple(LinearKernels(tile.instruction, (tile.name, *passes), tile) for tile in tiles)
    return Op(name, native, LinearKernels("torch", ()), selftest.CASES)


INT8_LINEAR = _op("int8 linear", False, variants_in("linear_passes"))
FP8_LINEAR = _op("fp8 linear", True, variants_in("linear_passes", "linear_quantize_fp8"))
