"""Chooses where a quantized linear layer runs, and runs its steps there."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import settings
from ..catalog import VARIANTS
from ..linear import CODE_ALIGNMENT, Activation, Layer, Quantized, Residual
from ..linear import launch as linear_launch
from ..linear import reference as linear_reference
from ..runtime import index_of
from ..util import round_up
from .backend import TENSOR_CORE
from .selection import fastest


@dataclass(frozen=True)
class LinearBackend:
    name: str  #: "wgmma", "mma" or "torch"
    #: Why no faster back end is in use.
    reason: str = ""

    @property
    def is_native(self) -> bool:
        return self.name != "torch"

    def prepare(self, layer: Layer) -> Layer:
        """What the other methods take as ``layer``."""
        return linear_launch.aligned(layer) if self.is_native else layer

    def quantize(self, x: Tensor, activation: Activation, layer: Layer, out: Quantized) -> None:
        (linear_launch if self.is_native else linear_reference).quantize(
            x, activation, layer, out
        )

    def multiply(self, x: Quantized, layer: Layer, residual: Residual | None, out: Tensor) -> None:
        if not self.is_native:
            linear_reference.multiply(x, layer, residual, out)
        elif residual is None and _suits_scaled_mm(layer, out):
            _scaled_mm(x, layer, out)
        else:
            linear_launch.multiply(self.name, x, layer, residual, out)

    def dequantize(self, layer: Layer, out: Tensor) -> None:
        (linear_launch if self.is_native else linear_reference).dequantize(layer, out)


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


def empty_quantized(like: Tensor, rows: int, layer: Layer) -> Quantized:
    depth = layer.weight.shape[1]
    pitch = round_up(depth, CODE_ALIGNMENT)
    codes = like.new_empty(rows, pitch, dtype=layer.weight.dtype)
    scales = like.new_empty(rows, dtype=torch.float32)
    return Quantized(codes if pitch == depth else codes[:, :depth], scales)


_chosen: dict[tuple[object, ...], LinearBackend] = {}


def select_linear(device: torch.device, is_fp8: bool) -> LinearBackend:
    """The fastest back end that works and that ``HALO_BACKEND`` allows, compiled and ready."""
    key = (device.type, index_of(device), is_fp8, settings.selection())
    return _chosen.get(key) or _chosen.setdefault(key, _choose(device, is_fp8))


def _choose(device: torch.device, is_fp8: bool) -> LinearBackend:
    passes = ("linear_passes", "linear_quantize_fp8") if is_fp8 else ("linear_passes",)
    products = {name: linear_launch.tile_for(name, is_fp8).name for name in TENSOR_CORE}
    families = {name: (VARIANTS[each].family, *passes) for name, each in products.items()}
    return LinearBackend(*fastest(device, families))
