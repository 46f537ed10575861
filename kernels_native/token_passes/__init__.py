"""The elementwise passes of a transformer block: norms, activations, residuals and RoPE."""

from .op import FP8_TOKEN_PASSES, TOKEN_PASSES, TokenPasses
from .spec import GatedResidual, HeadNorm, Norm, QKNorm, Rope, RopeAxis, RopeMatrices

__all__ = [
    "FP8_TOKEN_PASSES",
    "TOKEN_PASSES",
    "GatedResidual",
    "HeadNorm",
    "Norm",
    "QKNorm",
    "Rope",
    "RopeAxis",
    "RopeMatrices",
    "TokenPasses",
]
