"""The forwards that stand in for a quantized layer's and a feed-forward block's.

Weights are borrowed from ComfyUI on every call, since LoRA, offloading and dynamic VRAM all act
at that moment. Whatever the kernels cannot take goes to the module's own forward.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...kernels_native import fp8_linear, int8_linear
from ...kernels_native.linear import Layer
from ...kernels_native.torch_ops import feed_forward
from ..fingerprint import Watch, has_global_hooks, walk
from ..loan import rotation_group
from ..overrides import StandIn, in_modules, override
from .failures import failure
from .race import MARGIN, is_timed, time_ratio
from .recognition import FeedForward, is_hooked_inside, recognise
from .report import STOCK_IS_FASTER, Entry, Path, stock
from .weights import (
    FULL_PRECISION,
    NOT_HANDED_OVER,
    borrow,
    call_obstacle,
    format_obstacle,
    operands,
    resident_copy,
)

_NOT_HANDED_OVER = stock(NOT_HANDED_OVER)
#: A GEMM is at its full rate with this many rows.
_TIMED_ROWS = 4096
#: Bounds the memory that timing a very wide layer takes.
_TIMED_VALUES = 1 << 26
#: With a smaller weight the CPU sets the pace, whatever the rows.
_LARGE_WEIGHT = 1 << 22


def _layer_objection(module: nn.Module) -> str | None:
    if getattr(module, "layout_type", "") is None:
        return FULL_PRECISION
    return format_obstacle(module) or override({"": module}, "forward")


class LayerForward(StandIn):
    def __init__(self, name: str, module: Any, kernels: str, entry: Entry) -> None:
        self.name, self.module, self.entry = name, module, entry
        self.path, self.tiled_path = Path(kernels), Path(kernels, is_tiled=True)
        self._kernels = kernels
        self.fused_path = Path(kernels, is_fused=True)
        self.watch = Watch(module, _layer_objection)
        #: Our time over stock's, by the bit length of the rows.
        self._ratios: dict[int, float] = {}
        #: The same on many rows, once ``time`` has been called.
        self.ratio = 1.0

    def time(self, device: torch.device) -> None:
        """Before any call. Compiled code goes by this, and so does the layer's block."""
        module = self.module
        if module.in_features * module.out_features >= _LARGE_WEIGHT:
            with contextlib.suppress(Exception):  # a call meets the same, and reports it
                self.ratio = self._ratio(_TIMED_ROWS, device, module.weight.dtype)

    def _ratio(self, rows: int, device: torch.device, dtype: torch.dtype) -> float:
        size = min(rows, _TIMED_ROWS).bit_length()
        if size not in self._ratios:
            if not is_timed(device):
                return 1
            module, weight = self.module, self.module.weight
            rows = min(1 << size >> 1, _TIMED_VALUES // module.out_features) or 1
            form = rotation_group(weight), weight._params.scale.numel(), module.bias is None
            question = "linear", self._kernels, dtype, rows, *weight.shape, *form

            @cache
            def trial() -> tuple[LayerForward, Tensor]:
                generator = torch.Generator(device).manual_seed(0)
                x = torch.empty(rows, module.in_features, device=device, dtype=dtype)
                layer = LayerForward("", resident_copy(module, device), "", Entry(self.path))
                return layer, x.normal_(generator=generator)

            def ours() -> None:
                layer, x = trial()
                layer.watch.objection()
                layer.attempt(x, None)

            def theirs() -> None:
                layer, x = trial()
                type(module).forward(layer.module, x)

            self._ratios[size] = time_ratio(question, device, ours, theirs)
        return self._ratios[size]

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            if self.entry.is_bypassed:
                self.entry.ran = STOCK_IS_FASTER
            elif reason := self._obstacle(input):
                self.entry.ran = stock(reason)
            elif (result := self.attempt(input, None)) is not None:
                return result
        except Exception as error:  # Cancel is not one
            self.entry.failure = failure(error)
            self.entry.ran = stock(self.entry.failure)
        return type(self.module).forward(self.module, input, *args, **kwargs)

    def _obstacle(self, x: Tensor) -> str | None:
        if self.is_outrun(x):
            return STOCK_IS_FASTER.reason
        if reason := self.entry.failure or call_obstacle(self.module, x) or self.watch.objection():
            return reason
        if not torch.compiler.is_compiling():
            self._ratio(x.shape[:-1].numel(), x.device, x.dtype)
        return STOCK_IS_FASTER.reason if self.is_outrun(x) else None

    def is_outrun(self, x: Tensor) -> bool:
        """Whether stock is known to be faster. Asked first, since where the CPU sets the pace even
        the other checks would show."""
        if torch.compiler.is_compiling():
            return self.ratio > MARGIN
        size = min(x.shape[:-1].numel(), _TIMED_ROWS).bit_length()
        return self.entry.is_bypassed or self._ratios.get(size, 1) > MARGIN

    def attempt(self, x: Tensor, activation: str | None) -> Tensor | None:
        """``module(activation(x))`` on the kernels, or None if ComfyUI lends another weight."""
        comfy.ops.run_every_op()
        with borrow(self.module, x) as loan:
            layer = operands(self.module, loan, x)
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
        moved = LayerForward(self.name, model.get_submodule(self.name), self._kernels, self.entry)
        moved.ratio = self.ratio
        return moved


class TiledForward(StandIn):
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
        reason: str | None
        if len(args) != 1 or kwargs:
            reason = "the feed-forward block was given more than one input"
        elif self.down.is_outrun(args[0]):
            reason = STOCK_IS_FASTER.reason
        elif torch.compiler.is_compiling() and is_hooked_inside(self.module):
            reason = "another node hooks a part of the feed-forward block"
        else:
            reason = self.watch.objection()
        try:
            if not (reason := reason or self.down.must_be_called(args[0])):
                if (result := self._fused(args[0])) is not None:
                    return result
                reason = NOT_HANDED_OVER
        except Exception as error:
            reason = self.down.entry.failure = failure(error)
        return self._layer_by_layer(reason, args, kwargs)

    def _fused(self, x: Tensor) -> Tensor | None:
        up, down = self.up, self.down
        if up is None or up.must_be_called(x):
            hidden = self.module.get_submodule(self.form.up)(x)
            if call_obstacle(down.module, hidden):
                return None
            return down.attempt(hidden, self.form.activation)
        comfy.ops.run_every_op()
        with borrow(up.module, x) as loan:
            if (first := operands(up.module, loan, x)) is None:
                return None
            weight, scale, bias = loan.outlasting_the_next(*first[:3])
            first = Layer(weight, scale, bias, *first[3:])
            with borrow(down.module, x) as next_loan:
                if (second := operands(down.module, next_loan, x)) is None:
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

    def on(self, model: nn.Module, layers: Mapping[str, LayerForward]) -> TiledForward:
        """The same for another copy of the model, given those of its layers that have moved."""
        up, down = (
            layer and (layers.get(layer.name) or layer.on(model)) for layer in (self.up, self.down)
        )
        assert down is not None
        return TiledForward(self.name, model.get_submodule(self.name), self.form, up, down)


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
