"""The forwards that stand in for a quantized layer's and a feed-forward block's.

Weights are borrowed from ComfyUI on every call, since LoRA, offloading and dynamic VRAM all act
at that moment. Whatever the kernels cannot take goes to the module's own forward.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor, nn

from ...kernels_native import fp8_linear, int8_linear
from ...kernels_native.linear import FP8, GROUPS, Layer
from ...kernels_native.torch_ops import feed_forward
from ...kernels_native.util import FLOAT_DTYPES
from ..fingerprint import Watch, has_global_hooks, walk
from ..loan import Loan
from ..overrides import in_modules, override
from .recognition import FeedForward, is_hooked_inside, recognise
from .report import FULL_PRECISION_BY_DESIGN, Entry, Path, stock

FORMATS = {"int8_tensorwise": "int8", "float8_e4m3fn": "fp8"}
_FULL_PRECISION = "another node asks for full precision"
_NOT_HANDED_OVER = stock("ComfyUI handed over a dequantized or rearranged weight")


def _group(weight: Any) -> int:
    params = weight._params
    return int(params.convrot_groupsize) if getattr(params, "convrot", False) else 0


def _weight_obstacle(weight: Any) -> str | None:
    if not isinstance(weight, comfy.ops.QuantizedTensor):
        return "the weight is not quantized"
    if weight._qdata.dtype not in (torch.int8, FP8) or weight._qdata.dim() != 2:
        return "the weight is not an 8-bit matrix"
    if getattr(weight._params, "transposed", False) or getattr(weight._params, "tiled", False):
        return "the weight is transposed or tiled"
    if _group(weight) not in (0, *GROUPS):
        return f"the kernels do not take a convrot_groupsize of {_group(weight)}"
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


def _call_obstacle(module: Any, x: Tensor) -> str | None:
    if module.weight_function or module.bias_function:
        return "ComfyUI patches the weight in full precision, as for a LoRA on an offloaded layer"
    if module._full_precision_mm or getattr(module, "comfy_force_cast_weights", False):
        return _FULL_PRECISION
    if x.requires_grad or comfy.model_management.in_training:
        return "the model is being trained"
    if isinstance(x, comfy.ops.QuantizedTensor) or x.dtype not in FLOAT_DTYPES:
        return "the input is not float16, bfloat16 or float32"
    return None


def _borrow(module: Any, x: Tensor) -> Loan:
    cast = {"dtype": module.weight.dtype, "bias_dtype": x.dtype, "compute_dtype": x.dtype}
    return Loan(module, device=x.device, want_requant=True, **cast)


def _operands(module: Any, loan: Loan, x: Tensor) -> Layer | None:
    weight = loan.weight
    if _weight_obstacle(weight) is not None:
        return None
    input_scale = getattr(module, "input_scale", None)
    if input_scale is not None:
        input_scale = comfy.model_management.cast_to_device(input_scale, x.device, None)
    scale = weight._params.scale.to(x.device)
    return Layer(weight._qdata, scale, loan.bias, _group(weight), input_scale)


def _layer_objection(module: nn.Module) -> str | None:
    if getattr(module, "layout_type", "") is None:
        return _FULL_PRECISION
    return format_obstacle(module) or override({"": module}, "forward")


class LayerForward:
    def __init__(self, name: str, module: Any, kernels: str, entry: Entry) -> None:
        self.name, self.module, self.entry = name, module, entry
        self.path, self.tiled_path = Path(kernels), Path(kernels, is_tiled=True)
        self._kernels = kernels
        self.watch = Watch(module, _layer_objection)

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if reason := self._obstacle(input):
            self.entry.ran = stock(reason)
        elif (result := self.attempt(input, None)) is not None:
            return result
        return type(self.module).forward(self.module, input, *args, **kwargs)

    def _obstacle(self, x: Tensor) -> str | None:
        return _call_obstacle(self.module, x) or self.watch.objection()

    def attempt(self, x: Tensor, activation: str | None) -> Tensor | None:
        """``module(activation(x))`` on the kernels, or None if ComfyUI lends another weight."""
        comfy.ops.run_every_op()
        with _borrow(self.module, x) as loan:
            layer = _operands(self.module, loan, x)
            self.entry.ran = _NOT_HANDED_OVER if layer is None else self.path
            if layer is None:
                return None
            weight, scale, bias, group, input_scale = layer
            if layer.is_fp8:
                return fp8_linear(x, weight, scale, bias, x.dtype, input_scale, activation)
            return int8_linear(x, weight, scale, bias, x.dtype, group > 0, group, activation)

    def must_be_called(self, x: Tensor) -> str | None:
        """Why calling the module would do more than reach the kernels. A bypass LoRA wraps it."""
        module = self.module
        is_hooked = module._forward_hooks or module._forward_pre_hooks or has_global_hooks()
        if is_hooked or not isinstance(module.forward, LayerForward):
            return "another node hooks or wraps the layer"
        return self._obstacle(x)

    def on(self, model: nn.Module) -> LayerForward:
        """The same for another copy of the model."""
        return LayerForward(self.name, model.get_submodule(self.name), self._kernels, self.entry)


class BlockForward:
    """``down(activation(up(x)))``. Without ``up``, the first layer is called as it is, untiled."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        form: FeedForward,
        up: LayerForward | None,
        down: LayerForward,
    ) -> None:
        self.name, self.module, self.form, self.up, self.down = name, module, form, up, down
        # Not a bound method, whose cycle would keep the weights until the next collection.
        objection = partial(_block_objection, form, up.module if up else None, down.module)
        self.watch = Watch(module, objection)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reason = self.watch.objection()
        if len(args) != 1 or kwargs:
            reason = "the feed-forward block was given more than one input"
        elif torch.compiler.is_compiling() and is_hooked_inside(self.module):
            reason = "another node hooks a part of the feed-forward block"
        reason = reason or self.down.must_be_called(args[0])
        if reason is None:
            if (result := self._fused(args[0])) is not None:
                return result
            reason = _NOT_HANDED_OVER.reason
        return self._layer_by_layer(reason, args, kwargs)

    def _fused(self, x: Tensor) -> Tensor | None:
        up, down = self.up, self.down
        if up is None or up.must_be_called(x):
            hidden = self.module.get_submodule(self.form.up)(x)
            if _call_obstacle(down.module, hidden):
                return None
            return down.attempt(hidden, self.form.activation)
        comfy.ops.run_every_op()
        with _borrow(up.module, x) as loan:
            if (first := _operands(up.module, loan, x)) is None:
                return None
            weight, scale, bias = loan.outlasting_the_next(*first[:3])
            first = Layer(weight, scale, bias, *first[3:])
            with _borrow(down.module, x) as next_loan:
                if (second := _operands(down.module, next_loan, x)) is None:
                    return None
                up.entry.ran, down.entry.ran = up.tiled_path, down.tiled_path
                return feed_forward(x, first, self.form.activation, second)

    def _layer_by_layer(self, reason: str | None, args: Any, kwargs: Any) -> Any:
        # The block may go past its second layer's forward, which otherwise corrects this.
        entry = self.down.entry
        entry.ran = stock(reason)
        result = type(self.module).forward(self.module, *args, **kwargs)
        if entry.ran.kernels:
            entry.ran = Path(entry.ran.kernels, reason)
        return result

    def on(self, model: nn.Module, layers: Mapping[str, LayerForward]) -> BlockForward:
        """The same for another copy of the model, given those of its layers that have moved."""
        up, down = (
            layer and (layers.get(layer.name) or layer.on(model)) for layer in (self.up, self.down)
        )
        assert down is not None
        return BlockForward(self.name, model.get_submodule(self.name), self.form, up, down)


def _block_objection(
    form: FeedForward, up: nn.Module | None, down: nn.Module, block: nn.Module
) -> str | None:
    modules = dict(walk(block))
    # What acts on the two layers themselves is their own forwards' concern.
    layers = modules.pop(form.up, None), modules.pop(form.down, None)
    if layers != (up or layers[0], down):
        return "another node replaces a layer of the feed-forward block"
    if reason := in_modules(modules, "forward"):
        return reason
    is_same = recognise(block) == form
    return None if is_same else "another node has changed what the feed-forward block computes"
