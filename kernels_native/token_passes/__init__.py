"""The elementwise passes of a transformer block: norms, activations, residuals and RoPE."""

from . import reference
from .spec import ActivationName, HeadNorm, Norm, Rope, RopeAxis

__all__ = [
    "ActivationName",
    "HeadNorm",
    "Norm",
    "Rope",
    "RopeAxis",
    "reference",
]
