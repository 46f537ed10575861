"""Quantized linear layers: quantizing, and int8 and fp8 GEMMs."""

from . import launch, reference, selftest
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
)

__all__ = [
    "ACTIVATIONS",
    "CODE_ALIGNMENT",
    "FP8",
    "GROUPS",
    "TORCH_ACTIVATIONS",
    "Activation",
    "Layer",
    "Quantized",
    "Residual",
    "activate",
    "launch",
    "reference",
    "rotate",
    "selftest",
]
