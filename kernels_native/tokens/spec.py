"""The layers that the token ops take. Their tensors are read where they lie, and never kept."""

from __future__ import annotations

from typing import NamedTuple

from ..linear import ActivationName, Dense, Layer, Linear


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


def some_outputs(layer: Linear, rows: slice) -> Linear:
    """The layer that gives only these output channels."""
    weight, bias = layer.weight[rows], None if layer.bias is None else layer.bias[rows]
    if isinstance(layer, Dense):
        return Dense(weight, bias)
    scale = layer.scale[rows] if layer.scale.numel() > 1 else layer.scale
    return layer._replace(weight=weight, bias=bias, scale=scale)


def swiglu_factors(layer: Linear) -> list[Linear]:
    """The gate's rows of a SwiGLU layer, and the others."""
    middle = len(layer.weight) // 2
    return [some_outputs(layer, slice(middle)), some_outputs(layer, slice(middle, None))]


def share_operand(a: Linear, b: Linear) -> bool:
    """Whether two layers' GEMMs read an input in the same form."""
    if isinstance(a, Layer) and isinstance(b, Layer):
        return (a.is_fp8, a.group) == (b.is_fp8, b.group) and a.input_scale is b.input_scale
    return type(a) is type(b)
