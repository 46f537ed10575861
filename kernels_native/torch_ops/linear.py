"""``int8_linear`` and ``fp8_linear``."""

from __future__ import annotations

import torch
from torch import Tensor

from ..linear import FP8, Activation, Layer
from .checks import check_no_overlap, check_out, check_out_dtype
from .linear_checks import (
    check_group,
    checked_activation,
    checked_layer,
    checked_residual,
    result_shape,
)
from .linear_steps import linear
from .registration import register

_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int group, Tensor? input_scale, "
    "str input_act, Tensor? input_act_weight, float input_act_eps, Tensor? residual, "
    "Tensor? residual_scale"
)


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    weight_tiled: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """``residual + residual_scale * linear(input_act(x))``, with each row of x rounded to int8.

    ``x`` is ``[..., K]`` and ``weight`` is int8 ``[N, K]``. The result is bfloat16, as
    comfy-kitchen's is, unless ``out_dtype`` or ``out`` says otherwise. ``out`` may be ``residual``.
    """
    if weight.dtype != torch.int8:
        raise TypeError(f"weight must be int8, not {weight.dtype}")
    if weight_tiled:
        weight = torch.ops.halo._untile_weight(weight)
    if convrot:
        check_group("convrot_groupsize", convrot_groupsize)
    layer = Layer(weight, weight_scale, bias, convrot_groupsize if convrot else 0)
    activation = Activation(input_act or "none", input_act_weight, input_act_eps)
    return _call(x, layer, activation, residual, residual_scale, out, out_dtype)


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    input_scale: Tensor | None = None,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """``int8_linear`` for an e4m3 ``weight``. x is divided by ``input_scale``, and saturates."""
    if weight.dtype != FP8:
        raise TypeError(f"weight must be float8_e4m3fn, not {weight.dtype}")
    layer = Layer(weight, weight_scale, bias, 0, input_scale)
    activation = Activation(input_act or "none", input_act_weight, input_act_eps)
    return _call(x, layer, activation, residual, residual_scale, out, out_dtype)


def _call(
    x: Tensor,
    layer: Layer,
    activation: Activation,
    residual: Tensor | None,
    gate: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    check_out_dtype(out, out_dtype)
    dtype = out_dtype or torch.bfloat16
    is_traced = torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta
    if out is None and not is_traced and not x.requires_grad:
        # The dispatcher takes about as long as a small layer does.
        out = x.new_empty(result_shape(x, layer.weight, residual, gate), dtype=dtype)
        _compute(x, layer, activation, residual, gate, out)
        return out
    arguments = {
        "x": x,
        "weight": layer.weight,
        "weight_scale": layer.scale,
        "bias": layer.bias,
        "group": layer.group,
        "input_scale": layer.input_scale,
        "input_act": activation.name,
        "input_act_weight": activation.weight,
        "input_act_eps": activation.eps,
        "residual": residual,
        "residual_scale": gate,
    }
    if out is None:
        result: Tensor = torch.ops.halo.quantized_linear(**arguments, out_dtype=dtype)
        return result
    torch.ops.halo.quantized_linear_out(**arguments, out=out)
    return out


def _allocate(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    out_dtype: torch.dtype,
    **_: object,
) -> Tensor:
    return x.new_empty(result_shape(x, weight, residual, residual_scale), dtype=out_dtype)


def _run(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    group: int,
    input_scale: Tensor | None,
    input_act: str,
    input_act_weight: Tensor | None,
    input_act_eps: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    out: Tensor,
) -> None:
    check_out(out, result_shape(x, weight, residual, residual_scale), x.device)
    inputs = {"x": x, "weight": weight, "weight_scale": weight_scale, "bias": bias}
    inputs |= {"residual": residual, "residual_scale": residual_scale}
    check_no_overlap(out, inputs, in_place="residual")
    layer = Layer(weight, weight_scale, bias, group, input_scale)
    activation = Activation(input_act, input_act_weight, input_act_eps)
    _compute(x, layer, activation, residual, residual_scale, out)


def _compute(
    x: Tensor,
    layer: Layer,
    activation: Activation,
    residual: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    layer = checked_layer(layer, x.device)
    columns, depth = layer.weight.shape
    activation = checked_activation(x, activation, depth)
    linear(x, layer, activation, checked_residual(x, columns, residual, gate), out)


register("quantized_linear", _ARGUMENTS, _allocate, _run, allocation="ScalarType out_dtype")
