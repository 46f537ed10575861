"""Checks the quantized linear ops' arguments, and gives them the form that back ends take.

Errors name the argument. The usual form passes quickly: a small layer takes tens of microseconds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..linear import ACTIVATIONS, TORCH_ACTIVATIONS, Activation, Layer, Residual
from ..log import warn_once
from ..util import FLOAT_DTYPES
from .checks import broadcast, broadcast_with, check_dtype

_POWERS_OF_4 = tuple(4**exponent for exponent in range(1, 16))


def check_group(name: str, group: int) -> None:
    if group not in _POWERS_OF_4:
        raise ValueError(f"{name} must be a power of 4, such as 64 or 256, not {group}")


def check_weight(weight: Tensor, group: int) -> None:
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape [N, K], not {list(weight.shape)}")
    if group:
        check_group("group", group)
        if weight.shape[1] % group:
            raise ValueError(
                f"weight's {weight.shape[1]} columns are not whole ConvRot groups of {group}"
            )


def moved(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    warn_once(
        f"a linear layer copies {name} to {device} on every call, as it is on {tensor.device}"
    )
    return tensor.to(device)


def as_floats(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on ``device``, in a dtype that the kernels read."""
    if tensor.dtype not in FLOAT_DTYPES:
        if tensor.is_complex():
            raise TypeError(f"{name} must be real, not {tensor.dtype}")
        warn_once(f"a linear layer copies {name}, because the kernels do not read {tensor.dtype}")
        tensor = tensor.float()
    return moved(name, tensor, device)


def _per_channel(name: str, tensor: Tensor, channels: int, device: torch.device) -> Tensor:
    if tensor.numel() not in (1, channels):
        raise ValueError(
            f"{name} must be one value, or one for each of {channels} channels, "
            f"but has shape {list(tensor.shape)}"
        )
    return as_floats(name, tensor, device)


def as_vector(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape == (size,) else tensor.reshape(-1).expand(size)


def checked_layer(layer: Layer, device: torch.device) -> Layer:
    check_weight(layer.weight, layer.group)
    columns, bias, input_scale = layer.weight.shape[0], layer.bias, layer.input_scale
    scale = _per_channel("weight_scale", layer.scale, columns, device)
    if bias is not None:
        bias = as_vector(_per_channel("bias", bias, columns, device), columns)
    if input_scale is not None:
        if input_scale.numel() != 1:
            raise ValueError(f"input_scale must be one value, not {list(input_scale.shape)}")
        input_scale = as_floats("input_scale", input_scale, device)
    return Layer(moved("weight", layer.weight, device), scale, bias, layer.group, input_scale)


def checked_activation(x: Tensor, activation: Activation, depth: int) -> Activation:
    """Also checks that ``x``, once activated, has ``depth`` columns."""
    name, weight = activation.name, activation.weight
    if name not in ACTIVATIONS and name not in TORCH_ACTIVATIONS:
        known = ", ".join(ACTIVATIONS + TORCH_ACTIVATIONS)
        raise ValueError(f"input_act {name!r} is not supported; use one of {known}")
    check_dtype("x", x.dtype)
    if not x.dim() or x.shape[-1] != depth * activation.width:
        raise ValueError(
            f"x must have shape [..., {depth * activation.width}], not {list(x.shape)}"
        )
    if name != "rms_norm":
        return Activation(name)
    if weight is None:
        raise ValueError('input_act_weight must be given with input_act "rms_norm"')
    weight = as_vector(_per_channel("input_act_weight", weight, depth, x.device), depth)
    return Activation(name, weight, activation.eps)


def _regrouped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Gives x's leading axes to a tensor that has one row for each of x's, grouped otherwise."""
    if broadcast(tensor.shape, shape) is not None or tensor.shape[-1] not in (1, shape[-1]):
        return tensor
    is_row_for_row = math.prod(tensor.shape[:-1]) == math.prod(shape[:-1])
    return tensor.reshape(*shape[:-1], tensor.shape[-1]) if is_row_for_row else tensor


def result_shape(
    x: Tensor, weight: Tensor, residual: Tensor | None, gate: Tensor | None
) -> tuple[int, ...]:
    """``[..., N]``, unless the residual or its scale broadcasts it to more."""
    shape = product = (*x.shape[:-1], *weight.shape[:1])
    if residual is not None:
        if residual.shape != product:
            shape = broadcast_with("residual", _regrouped(residual, product), shape)
        if gate is not None and gate.shape != product[-1:]:
            shape = broadcast_with("residual_scale", _regrouped(gate, product), shape)
    return shape


def checked_residual(
    x: Tensor, columns: int, residual: Tensor | None, gate: Tensor | None
) -> Residual | None:
    """Both broadcast against ``[..., columns]``, given that ``result_shape`` took them."""
    if residual is None:
        return None
    product = (*x.shape[:-1], columns)
    if residual.shape != product:
        residual = _regrouped(residual, product)
    if gate is not None:
        if gate.shape != (columns,):
            gate = _regrouped(gate, product)
        gate = as_floats("residual_scale", gate, x.device)
    return Residual(as_floats("residual", residual, x.device), gate)
