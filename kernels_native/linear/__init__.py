"""Quantized linear layers: quantizing, and int8 and fp8 GEMMs."""

from .fused import FUSED_LINEARS, FusedKernels
from .gated_product import GatedProduct
from .op import FP8_LINEAR, INT8_LINEAR, LinearKernels
from .reference import activate, rotate
from .selftest import quantized_output
from .spec import (
    ACTIVATIONS,
    CODE_ALIGNMENT,
    FP8,
    GROUPS,
    TORCH_ACTIVATIONS,
    Activation,
    ActivationName,
    Dense,
    Gate,
    Layer,
    Linear,
    Operand,
    Quantized,
    Residual,
    empty_quantized,
)
from .tiling import tile_rows

__all__ = [
    "ACTIVATIONS",
    "CODE_ALIGNMENT",
    "FP8",
    "FP8_LINEAR",
    "FUSED_LINEARS",
    "GROUPS",
    "INT8_LINEAR",
    "TORCH_ACTIVATIONS",
    "Activation",
    "ActivationName",
    "Dense",
    "FusedKernels",
    "Gate",
    "GatedProduct",
    "Layer",
    "Linear",
    "LinearKernels",
    "Operand",
    "Quantized",
    "Residual",
    "activate",
    "empty_quantized",
    "quantized_output",
    "rotate",
    "tile_rows",
]
