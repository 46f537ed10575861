"""The layers that the token ops take. Their tensors are read where they lie, and never kept."""

from __future__ import annotations

from typing import NamedTuple

from ..linear import ActivationName, Dense, Layer, Linear


class LinearShape(NamedTuple):
    """What a plan needs to know of a linear layer."""

    in_channels: int
    out_channels: int
    quantized: bool = False
    #: The rank of its side path, once that is padded to a multiple of ``RANK_STEP``.
    rank: int = 0
    #: The size of a quantized layer's codes.
    code_bytes: int = 1

    @staticmethod
    def of(layer: Linear) -> LinearShape:
        out_channels, in_channels = layer.weight.shape
        rank = 0 if layer.low_rank is None else len(layer.low_rank.down)
        if isinstance(layer, Dense):
            return LinearShape(in_channels, out_channels, rank=rank)
        return LinearShape(in_channels, out_channels, True, rank, layer.weight.element_size())


class FeedForward(NamedTuple):
    """``down(activation(up(x)))``."""

    #: One layer, or SwiGLU's two with the gate first.
    up: tuple[Linear, ...]
    activation: ActivationName
    down: Linear


def some_outputs(layer: Linear, rows: slice) -> Linear:
    """The layer that gives only these output channels."""
    weight, bias = layer.weight[rows], None if layer.bias is None else layer.bias[rows]
    low_rank = layer.low_rank and layer.low_rank._replace(up=layer.low_rank.up[rows])
    if isinstance(layer, Dense):
        return Dense(weight, bias, low_rank)
    scale = layer.scale[rows] if layer.scale.numel() > 1 else layer.scale
    return layer._replace(weight=weight, bias=bias, scale=scale, low_rank=low_rank)


def swiglu_factors(layer: Linear) -> list[Linear]:
    """The gate's rows of a SwiGLU layer, and the others."""
    middle = len(layer.weight) // 2
    return [some_outputs(layer, slice(middle)), some_outputs(layer, slice(middle, None))]


def share_operand(a: Linear, b: Linear) -> bool:
    """Whether two layers' GEMMs read an input in the same form."""
    if isinstance(a, Layer) and isinstance(b, Layer):
        is_alike = (a.weight.dtype, a.group) == (b.weight.dtype, b.group)
        return is_alike and a.input_scale is b.input_scale
    return type(a) is type(b)
