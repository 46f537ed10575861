"""The forwards that stand in for a quantized layer's and a feed-forward block's.

Weights are borrowed from the host on every call, since LoRA, offloading and dynamic VRAM all act
at that moment. Whatever the kernels cannot take goes to the module's own forward.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor, nn

from ..kernels_native import fp8_linear, int8_linear
from ..kernels_native._linear_feed_forward import feed_forward
from ..kernels_native._linear_job import FP8, GROUPS, Layer
from ..kernels_native._views import FLOAT_DTYPES
from ._model_report import ModelReport, stock

FORMATS = {"int8_tensorwise": "int8", "float8_e4m3fn": "fp8"}
_NOT_HANDED_OVER = stock("the host handed over a dequantized or rearranged weight")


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
        return "the checkpoint asks for full precision"
    if getattr(module, "_full_precision_mm", False):
        return f"ComfyUI runs {module.quant_format} in full precision on this device"
    if getattr(module, "pre_quant_scale", None) is not None:
        return "the layer has a pre_quant_scale"
    return _weight_obstacle(module.weight)


def _call_obstacle(module: Any, x: Tensor) -> str | None:
    if module.weight_function or module.bias_function:
        return "the host patches the weight in full precision, as for a LoRA on an offloaded layer"
    if module._full_precision_mm or getattr(module, "comfy_force_cast_weights", False):
        return "another node asks for full precision"
    if x.requires_grad or comfy.model_management.in_training:
        return "the model is being trained"
    if isinstance(x, comfy.ops.QuantizedTensor) or x.dtype not in FLOAT_DTYPES:
        return "the input is not float16, bfloat16 or float32"
    return None


class _Loan:
    """A module's parameters on the input's device, until ``end``."""

    def __init__(self, module: Any, x: Tensor) -> None:
        weight, bias, token = comfy.ops.cast_bias_weight(
            module,
            dtype=module.weight.dtype,
            device=x.device,
            bias_dtype=x.dtype,
            offloadable=True,
            compute_dtype=x.dtype,
            want_requant=True,
        )
        self._held: tuple[Any, ...] | None = (module, weight, bias, token)
        self.layer: Layer | None = None
        if _weight_obstacle(weight) is None:
            input_scale = getattr(module, "input_scale", None)
            if input_scale is not None:
                input_scale = comfy.model_management.cast_to_device(input_scale, x.device, None)
            scale = weight._params.scale.to(x.device)
            self.layer = Layer(weight._qdata, scale, bias, _group(weight), input_scale)

    def outlast_the_next(self) -> None:
        """Copies parameters that came by an offload stream, whose buffer the next loan may take."""
        if self._held and self.layer and self._held[3] and self._held[3][0] is not None:
            weight, scale, bias = self.layer[:3]
            bias = None if bias is None else bias.clone()
            self.layer = Layer(weight.clone(), scale.clone(), bias, *self.layer[3:])
            self.end()

    def end(self) -> None:
        held, self._held = self._held, None
        if held:
            comfy.ops.uncast_bias_weight(*held)


@dataclass(frozen=True, eq=False)
class LayerForward:
    name: str
    module: Any
    path: str  #: how the report names this layer's fast path
    report: ModelReport

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = self.attempt(input, None)
        if result is None:
            return type(self.module).forward(self.module, input, *args, **kwargs)
        return result

    def attempt(self, x: Tensor, activation: str | None) -> Tensor | None:
        """``module(activation(x))`` on the kernels, or None."""
        if reason := _call_obstacle(self.module, x):
            self.report.note(self.name, stock(reason))
            return None
        comfy.ops.run_every_op()
        loan = _Loan(self.module, x)
        try:
            self.report.note(self.name, self.path if loan.layer else _NOT_HANDED_OVER)
            if loan.layer is None:
                return None
            weight, scale, bias, group, input_scale = loan.layer
            if loan.layer.is_fp8:
                return fp8_linear(x, weight, scale, bias, x.dtype, input_scale, activation)
            return int8_linear(x, weight, scale, bias, x.dtype, group > 0, group, activation)
        finally:
            loan.end()

    def may_be_skipped(self, x: Tensor) -> bool:
        """Whether calling the module would only reach the kernels. A bypass LoRA wraps it."""
        module = self.module
        is_wrapped = not isinstance(module.forward, LayerForward)
        if is_wrapped or module._forward_hooks or module._forward_pre_hooks:
            return False
        return _call_obstacle(module, x) is None

    def on(self, model: nn.Module) -> LayerForward:
        """The same for another copy of the model."""
        return replace(self, module=model.get_submodule(self.name))

    @property
    def tiled_path(self) -> str:
        return f"{self.path}, in tiled feed-forward blocks"


@dataclass(frozen=True, eq=False)
class BlockForward:
    """``down(activation(up(x)))``. Without ``up``, the first layer is called as it is, untiled."""

    name: str
    module: Any
    up_name: str
    up_module: Any
    up: LayerForward | None
    activation: str
    down: LayerForward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = None
        if len(args) == 1 and not kwargs and self.down.may_be_skipped(args[0]):
            if self.up is not None and self.up.may_be_skipped(args[0]):
                result = self._in_tiles(args[0], self.up)
            else:
                result = self.down.attempt(self.up_module(args[0]), self.activation)
        if result is None:
            # The block may go past its second layer's forward, which otherwise corrects this.
            reason = "the feed-forward block is wrapped, patched in full precision or given more"
            self.down.report.note(self.down.name, stock(f"{reason} than one input"))
            return type(self.module).forward(self.module, *args, **kwargs)
        return result

    def _in_tiles(self, x: Tensor, up: LayerForward) -> Tensor | None:
        comfy.ops.run_every_op()
        first = _Loan(up.module, x)
        try:
            first.outlast_the_next()
            second = _Loan(self.down.module, x)
            try:
                if first.layer is None or second.layer is None:
                    return None
                up.report.note(up.name, up.tiled_path)
                up.report.note(self.down.name, self.down.tiled_path)
                return feed_forward(x, first.layer, self.activation, second.layer)
            finally:
                second.end()
        finally:
            first.end()

    def on(self, model: nn.Module) -> BlockForward:
        """The same for another copy of the model."""
        return replace(
            self,
            module=model.get_submodule(self.name),
            up_module=model.get_submodule(self.up_name),
            up=self.up and self.up.on(model),
            down=self.down.on(model),
        )
