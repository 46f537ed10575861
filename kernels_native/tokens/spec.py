"""The layers that the token ops take. Their tensors are read where they lie, and never kept."""

from __future__ import annotations

from typing import NamedTuple

from ..linear import Layer, Linear
from ..token_passes import ActivationName


class LinearShape(NamedTuple):
    """What a plan needs to know of a linear layer."""

    in_channels: int
    out_channels: int
    quantized: bool = False

    @staticmethod
    def of(layer: Linear) -> LinearShape:
        out_channels, in_channels = layer.weight.shape
        return LinearShape(in_channels, out_channels, isinstance(layer, Layer))


class FeedForward(NamedTuple):
    """``down(activation(up(x)))``."""

    #: One layer, or SwiGLU's two with the gate first.
    up: tuple[Linear, ...]
    activation: ActivationName
    down: Linear
