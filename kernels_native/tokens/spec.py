"""The layers that the token ops take. Their tensors are read where they lie, and never kept."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..linear import Layer, Quantized
from ..token_passes import ActivationName


class Dense(NamedTuple):
    """A linear layer in the activations' own dtype."""

    weight: Tensor  #: ``[N, K]``
    bias: Tensor | None = None


#: A ``Layer`` is int8 or fp8.
Linear = Dense | Layer
#: What a GEMM reads: a matrix for a ``Dense`` layer, and 8-bit codes for a ``Layer``.
Operand = Tensor | Quantized


class LinearShape(NamedTuple):
    """What a plan needs to know of a linear layer."""

    in_channels: int
    out_channels: int
    quantized: bool = False

    @staticmethod
    def of(layer: Linear) -> LinearShape:
        return LinearShape(layer.weight.shape[1], layer.weight.shape[0], isinstance(layer, Layer))


class FeedForward(NamedTuple):
    """``down(activation(up(x)))``."""

    #: One layer, or SwiGLU's two with the gate first.
    up: tuple[Linear, ...]
    activation: ActivationName
    down: Linear
