"""Which of ComfyUI's linear layers the kernels take, and their weights as the kernels read them."""

from __future__ import annotations

import copy
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from ...kernels_native.linear import FP8, GROUPS, Layer
from ...kernels_native.util import FLOAT_DTYPES
from ..loan import Loan, rotation_group
from .report import FULL_PRECISION_BY_DESIGN

FORMATS = {"int8_tensorwise": "int8", "float8_e4m3fn": "fp8"}
FULL_PRECISION = "another node asks for full precision"
TRAINING = "the model is being trained"
NOT_HANDED_OVER = "ComfyUI handed over a dequantized or rearranged weight"


def _weight_obstacle(weight: Any) -> str | None:
    if not isinstance(weight, comfy.ops.QuantizedTensor):
        return "the weight is not quantized"
    if weight._qdata.dtype not in (torch.int8, FP8) or weight._qdata.dim() != 2:
        return "the weight is not an 8-bit matrix"
    if getattr(weight._params, "transposed", False) or getattr(weight._params, "tiled", False):
        return "the weight is transposed or tiled"
    if rotation_group(weight) not in (0, *GROUPS):
        return f"the kernels do not take a convrot_groupsize of {rotation_group(weight)}"
    return None


def format_obstacle(module: Any) -> str | None:
    """What in a quantized layer's checkpoint keeps it from the kernels."""
    if module.quant_format not in FORMATS:
        return f"the kernels do not take the format {module.quant_format}"
    if getattr(module, "_full_precision_mm_config", False):
        return FULL_PRECISION_BY_DESIGN.reason
    if getattr(module, "_full_precision_mm", False):
        return f"ComfyUI runs {module.quant_format} in full precision on this device"
    if getattr(module, "pre_quant_scale", None) is not None:
        return "the layer has a pre_quant_scale"
    return _weight_obstacle(module.weight)


def is_training(x: Tensor) -> bool:
    return bool(x.requires_grad or comfy.model_management.in_training)


def call_obstacle(module: Any, x: Tensor) -> str | None:
    if module.weight_function or module.bias_function:
        return "ComfyUI patches the weight in full precision, as for a LoRA on an offloaded layer"
    if module._full_precision_mm or getattr(module, "comfy_force_cast_weights", False):
        return FULL_PRECISION
    if is_training(x):
        return TRAINING
    if isinstance(x, comfy.ops.QuantizedTensor) or x.dtype not in FLOAT_DTYPES:
        return "the input is not float16, bfloat16 or float32"
    return None


def borrow(module: Any, x: Tensor) -> Loan:
    """A quantized layer's parameters, still quantized if ComfyUI can keep them so."""
    cast = {"dtype": module.weight.dtype, "bias_dtype": x.dtype, "compute_dtype": x.dtype}
    return Loan(module, device=x.device, want_requant=True, **cast)


def resident_copy(module: Any, device: torch.device) -> Any:
    """The layer with its weights on the device, and with nothing of ComfyUI's loading or LoRAs."""
    result = copy.copy(module)
    for name in ("_v", "_prefetch", "forward", "comfy_force_cast_weights"):
        vars(result).pop(name, None)
    result.weight_function, result.bias_function = [], []
    result._parameters = {
        name: None if tensor is None else tensor.to(device)
        for name, tensor in module._parameters.items()
    }
    return result


def operands(module: Any, loan: Loan, x: Tensor) -> Layer | None:
    weight = loan.weight
    if _weight_obstacle(weight) is not None:
        return None
    scale, input_scale = weight._params.scale, getattr(module, "input_scale", None)
    if input_scale is not None and input_scale.device != x.device:
        input_scale = comfy.model_management.cast_to_device(input_scale, x.device, None)
    if scale.device != x.device:
        scale = scale.to(x.device)
    return Layer(weight._qdata, scale, loan.bias, rotation_group(weight), input_scale)
