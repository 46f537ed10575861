"""The steps of a transformer block, for any model. ``select_tokens`` gives them for a device."""

from ..linear import Dense, Layer, Linear, Operand
from ..token_passes import ActivationName, HeadNorm, Norm, Rope, RopeAxis
from .attention import attention_bytes
from .ops import TokenOps, select_tokens
from .scratch import feed_forward_bytes, linear_bytes, operand_bytes
from .spec import FeedForward, LinearShape

__all__ = [
    "ActivationName",
    "Dense",
    "FeedForward",
    "HeadNorm",
    "Layer",
    "Linear",
    "LinearShape",
    "Norm",
    "Operand",
    "Rope",
    "RopeAxis",
    "TokenOps",
    "attention_bytes",
    "feed_forward_bytes",
    "linear_bytes",
    "operand_bytes",
    "select_tokens",
]
