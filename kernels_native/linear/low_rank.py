"""Puts a low-rank update, such as a LoRA, into the form in which a layer's GEMM adds it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from . import reference
from .spec import Activation, Dense, Linear, LowRank, empty_quantized

#: A rank is padded to a multiple of this.
RANK_STEP = 16
#: The size that the largest of a row's values has when it is rounded to fp8.
_FP8_PEAK = 256


def with_low_rank(layer: Linear, down: Tensor, up: Tensor) -> Linear:
    """Returns the layer that gives ``layer(x) + (x @ down.T) @ up.T``, with the same weight.

    ``down`` is ``[rank, K]`` and ``up`` is ``[N, rank]``, in any float dtype and with any strength
    multiplied in. Several updates are one whose ranks are concatenated. This allocates and
    synchronises. Its ``low_rank`` serves any layer with the same scale and ConvRot groups.
    """
    (out_channels, in_channels), rank = layer.weight.shape, len(down)
    if not rank or (down.shape, up.shape) != ((rank, in_channels), (out_channels, rank)):
        raise ValueError(
            f"a low-rank update of {list(up.shape)} by {list(down.shape)} does not fit a weight of "
            f"{list(layer.weight.shape)}"
        )
    if layer.low_rank is not None:
        raise ValueError("the layer has a low-rank update already: concatenate the two")
    device, padding = layer.weight.device, -rank % RANK_STEP
    down = functional.pad(down.to(device).float(), (0, 0, 0, padding))
    up = functional.pad(up.to(device).float(), (0, padding))
    if isinstance(layer, Dense):
        down, up = (each.to(layer.weight.dtype).contiguous() for each in (down, up))
        return layer._replace(low_rank=LowRank(down, up))
    if not layer.scale.all():
        raise ValueError("a layer with a scale of zero cannot take a low-rank update")
    down = reference.rotate(down, layer.group)
    sizes = (down.abs().amax(1) / _FP8_PEAK).clamp(min=1e-30)
    plain = layer._replace(group=0, input_scale=None)
    quantized = empty_quantized(down, len(down), plain)
    reference.quantize(down / sizes[:, None], Activation(), plain, quantized)
    up = up * (sizes * quantized.scales) / layer.scale.reshape(-1, 1)
    factors = LowRank(
        quantized.codes.contiguous(), up.to(torch.bfloat16).contiguous(), up.new_ones(1)
    )
    return layer._replace(low_rank=factors)
