"""``int8_linear``, ``fp8_linear`` and ``dequantize_int8_convrot_weight``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._linear_backend import LinearBackend, empty_quantized, select
from ._linear_checks import (
    check_dtype,
    check_group,
    check_input,
    check_layer,
    check_values,
)
from ._linear_job import FP8, Activation, Layer, Residual
from ._register import register
from ._select import announce
from ._views import check_out, on_device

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
        raise ValueError("weight_tiled is not supported; pass the weight row by row")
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


def dequantize_int8_convrot_weight(
    weight: Tensor,
    weight_scale: Tensor,
    group_size: int,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """An int8 ConvRot ``[N, K]`` weight, scaled and rotated back. float32 unless told otherwise."""
    if weight.dtype != torch.int8:
        raise TypeError(f"weight must be int8, not {weight.dtype}")
    check_group("group_size", group_size)
    _check_out_dtype(out, out_dtype)
    if out is None:
        result: Tensor = torch.ops.halo.dequantize_convrot(
            weight, weight_scale, group_size, out_dtype or torch.float32
        )
        return result
    torch.ops.halo.dequantize_convrot_out(weight, weight_scale, group_size, out)
    return out


def backend_for(device: torch.device, layer: Layer) -> LinearBackend:
    backend = select(device, layer.is_fp8)
    if device.type == "cuda" and not backend.is_native:
        announce(f"quantized linear layers run on torch, because {backend.reason}")
    return backend


def _check_out_dtype(out: Tensor | None, out_dtype: torch.dtype | None) -> None:
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype)
        if out is not None and out.dtype != out_dtype:
            raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")


def _call(
    x: Tensor,
    layer: Layer,
    activation: Activation,
    added: Tensor | None,
    gate: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    _check_out_dtype(out, out_dtype)
    if out is not None:
        torch.ops.halo.quantized_linear_out(x, *layer, *activation, added, gate, out)
        return out
    dtype = out_dtype or torch.bfloat16
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.requires_grad or x.is_meta:
        result: Tensor = torch.ops.halo.quantized_linear(x, *layer, *activation, added, gate, dtype)
        return result
    # The dispatcher takes about as long as a small layer does.
    out = x.new_empty(_check(x, layer, activation, added, gate), dtype=dtype)
    _compute(x, layer, activation, added, gate, out)
    return out


def _allocate(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], *weight.shape[:1]), dtype=others[-1])


def _as_matrix(tensor: Tensor) -> Tensor:
    """A view, or a copy where the leading axes have no common stride."""
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def _run(x: Tensor, *others: Any) -> None:
    layer, activation = Layer(*others[:5]), Activation(*others[5:8])
    added, gate, out = others[8:]
    shape = _check(x, layer, activation, added, gate)
    inputs = {"x": x, "weight": layer.weight, "weight_scale": layer.scale, "bias": layer.bias}
    check_out(out, shape, inputs | {"residual": added, "residual_scale": gate}, "residual")
    _compute(x, layer, activation, added, gate, out)


def _check(
    x: Tensor, layer: Layer, activation: Activation, added: Tensor | None, gate: Tensor | None
) -> tuple[int, ...]:
    """Returns the result's shape."""
    device = x.device
    check_layer(layer, device)
    columns, depth = layer.weight.shape
    check_input(x, activation, depth)
    shape = (*x.shape[:-1], columns)
    if added is not None:
        check_values("residual", added, shape, device)
    if gate is not None:
        if added is None:
            raise ValueError("residual_scale is given without residual")
        check_values("residual_scale", gate, (columns,), device)
    return shape


def _compute(
    x: Tensor,
    layer: Layer,
    activation: Activation,
    added: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    if not out.numel():
        return
    device, depth = x.device, layer.weight.shape[1]
    matrix = _as_matrix(out)
    residual = None if added is None else Residual(_as_matrix(added), gate)
    with on_device(device):
        backend = backend_for(device, layer) if depth else LinearBackend("torch")
        layer = backend.prepare(layer)
        quantized = empty_quantized(x, matrix.shape[0], layer)
        if depth:
            backend.quantize(_as_matrix(x), activation, layer, quantized)
        else:
            quantized.scales.zero_()
        backend.multiply(quantized, layer, residual, matrix)
    if matrix is not out and matrix.data_ptr() != out.data_ptr():
        out.copy_(matrix.view(out.shape))


def _allocate_weight(weight: Tensor, scale: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    return weight.new_empty(weight.shape, dtype=dtype)


def _dequantize(weight: Tensor, scale: Tensor, group: int, out: Tensor) -> None:
    layer = Layer(weight, scale, None, group)
    check_layer(layer, weight.device)
    check_out(out, weight.shape, {"weight": weight, "weight_scale": scale})
    if out.numel():
        with on_device(weight.device):
            backend = backend_for(weight.device, layer)
            backend.dequantize(backend.prepare(layer), out)


register("quantized_linear", _ARGUMENTS, _allocate, _run, allocation="ScalarType out_dtype")
register(
    "dequantize_convrot",
    "Tensor weight, Tensor weight_scale, int group",
    _allocate_weight,
    _dequantize,
    allocation="ScalarType out_dtype",
)
