"""Quantized linear layers: quantizing, and int8 and fp8 GEMMs."""

from . import launch, reference
from .op import FP8_LINEAR, INT8_LINEAR, LinearKernels
from .reference import activate, rotate
from .spec import (
    ACTIVATIONS,
    CODE_ALIGNMENT,
    FP8,
    GROUPS,
    TORCH_ACTIVATIONS,
    Activation,
    Layer,
    Quantized,
    Residual,
    empty_quantized,
)

__all__ = [
    "ACTIVATIONS",
    "CODE_ALIGNMENT",
    "FP8",
    "FP8_LINEAR",
    "GROUPS",
    "INT8_LINEAR",
    "TORCH_ACTIVATIONS",
    "Activation",
    "Layer",
    "LinearKernels",
    "Quantized",
    "Residual",
    "activate",
    "empty_quantized",
    "launch",
    "reference",
    "rotate",
]
