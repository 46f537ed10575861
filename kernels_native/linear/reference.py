"""The quantized linear layer's steps in plain torch, in fp32 between the 8-bit roundings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .spec import FP8, Activation, Layer, Quantized, Residual

#: fp32 sums this many int8 products exactly.
_EXACT_RUN = 1024
_ELEMENTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
}


def rotate(values: Tensor, group: int) -> Tensor:
    """ConvRot's regular Hadamard transform of each ``group`` columns. It is its own inverse."""
    shape, step = values.shape, 1
    while step < group:
        digits = values.reshape(-1, 4, step)
        values = digits.sum(1, keepdim=True) / 2 - digits.flip(1)
        step *= 4
    return values.reshape(shape)


def _soft_cap(x: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(x / limit)


def activate(x: Tensor, activation: Activation) -> Tensor:
    values = _ungated(x, activation)
    if (gate := activation.gate) is None:
        return values
    factors = gate.scale * _ELEMENTWISE[gate.activation](gate.values.to(x.dtype))
    return (values.unflatten(1, (factors.shape[1], -1)) * factors[:, :, None]).flatten(1)


def _ungated(x: Tensor, activation: Activation) -> Tensor:
    if activation.name == "swiglu":
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up
    if activation.name == "situ":
        # SwiGLU with both factors soft-capped, and with the gate second.
        up, gate = x.chunk(2, dim=-1)
        return _soft_cap(gate, 4) * gate.sigmoid() * _soft_cap(up, 25)
    if activation.weight is not None:
        return x * activation.weight * (x.square().mean(-1, keepdim=True) + activation.eps).rsqrt()
    return _ELEMENTWISE[activation.name](x)


def quantize(x: Tensor, activation: Activation, layer: Layer, out: Quantized) -> None:
    values = rotate(activate(x.float(), activation), layer.group)
    if layer.is_fp8:
        out.scales[:] = 1 if layer.input_scale is None else layer.input_scale
        limit = torch.finfo(FP8).max
        out.codes.copy_((values / out.scales[:, None]).clamp(-limit, limit))
    elif layer.weight.dtype == torch.float16:
        out.scales[:] = torch.exp2(values.abs().amax(-1).clamp(min=2.0**-97).frexp().exponent - 4.0)
        out.codes.copy_(values / out.scales[:, None])
    else:
        out.scales[:] = (values.abs().amax(-1) / 127).clamp(min=1e-30)
        out.codes.copy_((values / out.scales[:, None]).round())


def multiply(
    x: Quantized, layer: Layer, residual: Residual | None, out: Tensor, side: Tensor | None = None
) -> None:
    result = torch.zeros_like(out, dtype=torch.float32)
    runs = zip(x.codes.split(_EXACT_RUN, 1), layer.weight.split(_EXACT_RUN, 1), strict=True)
    # Autocast would round these sums to 16 bits, where fp16 overflows.
    with torch.autocast(out.device.type, enabled=False):
        for codes, weight in runs:
            result += codes.float() @ weight.float().T
        if side is not None and layer.low_rank is not None:
            result += side.float() @ layer.low_rank.up.float().T
    result *= x.scales[:, None]
    result *= layer.scale.reshape(-1)
    if layer.bias is not None:
        result += layer.bias
    if residual is not None:
        if residual.gate is not None:
            result *= residual.gate
        result += residual.values
    out.copy_(result)


def dequantize(layer: Layer, out: Tensor) -> None:
    out.copy_(rotate(layer.weight.float(), layer.group) * layer.scale.reshape(-1, 1))
