"""Checks on the quantized linear ops' arguments. Errors name the argument."""

from __future__ import annotations

import torch
from torch import Tensor

from ._linear_job import ACTIVATIONS, GROUPS, Activation, Layer
from ._views import FLOAT_DTYPES, check_tensor


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {dtype}")


def check_group(name: str, group: int) -> None:
    if group not in GROUPS:
        raise ValueError(f"{name} must be 64 or 256, not {group}")


def check_values(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """``check_tensor``, but quick to pass: a small layer takes only tens of microseconds."""
    if tensor.shape != shape or tensor.dtype not in FLOAT_DTYPES or tensor.device != device:
        check_tensor(name, tensor, shape, device)


def check_layer(layer: Layer, device: torch.device) -> None:
    weight = layer.weight
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape [N, K], not {list(weight.shape)}")
    if weight.device != device:
        raise ValueError(f"weight must be on {device} with x, not on {weight.device}")
    columns, depth = weight.shape
    if layer.group and depth % layer.group:
        raise ValueError(f"weight's {depth} columns are not whole ConvRot groups of {layer.group}")
    if layer.scale.numel() != 1 and layer.scale.shape not in ((columns,), (columns, 1)):
        raise ValueError(
            f"weight_scale must be one value, or have shape [{columns}] or [{columns}, 1], "
            f"not {list(layer.scale.shape)}"
        )
    check_values("weight_scale", layer.scale, layer.scale.shape, device)
    if layer.bias is not None:
        check_values("bias", layer.bias, (columns,), device)
    if layer.input_scale is not None:
        check_values("input_scale", layer.input_scale, (1,) * layer.input_scale.dim(), device)


def check_input(x: Tensor, activation: Activation, depth: int) -> None:
    if activation.name not in ACTIVATIONS:
        raise ValueError(
            f"input_act {activation.name!r} is not supported; use one of {', '.join(ACTIVATIONS)}"
        )
    check_dtype("x", x.dtype)
    if not x.dim() or x.shape[-1] != depth * activation.width:
        raise ValueError(
            f"x must have shape [..., {depth * activation.width}], not {list(x.shape)}"
        )
    if (activation.name == "rms_norm") != (activation.weight is not None):
        raise ValueError('input_act_weight must be given with input_act "rms_norm", and only then')
    if activation.weight is not None:
        check_values("input_act_weight", activation.weight, (depth,), x.device)
