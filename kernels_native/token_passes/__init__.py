"""The elementwise passes of a transformer block: norms, activations, residuals and RoPE."""

from .op import FP8_TOKEN_PASSES, TOKEN_PASSES, TokenPasses
from .spec import ActivationName, HeadNorm, Norm, NormedTurn, Rope, RopeAxis

__all__ = [
    "FP8_TOKEN_PASSES",
    "TOKEN_PASSES",
    "ActivationName",
    "HeadNorm",
    "Norm",
    "NormedTurn",
    "Rope",
    "RopeAxis",
    "TokenPasses",
]
