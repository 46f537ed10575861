"""Borrows a block's weights from ComfyUI, one at a time."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import ExitStack
from typing import Any

import comfy.ops
from torch import Tensor, nn

from ....kernels_native.tokens import Dense, Layer, Linear, TokenOps
from ...loan import Loan, is_on
from ..weights import NOT_HANDED_OVER, borrow, call_obstacle, format_obstacle, operands

#: Converting a weight costs about what its GEMM saves on this many tokens.
CONVERTED_TOKENS = 2048


class Lender:
    """A weight is valid until the next is asked for, or, with ``again``, until ``release``."""

    def __init__(
        self,
        ops: TokenOps,
        like: Tensor,
        peers: Mapping[nn.Module, nn.Module],
        convertible: Container[nn.Module] = (),
    ) -> None:
        self._ops, self._like, self._convertible = ops, like, convertible
        #: For an fp8 layer, the first in the block that has an equal input scale.
        self._peers = peers
        self._input_scales: dict[nn.Module, Tensor | None] = {}
        self._kept: dict[nn.Module, Any] = {}
        self._brief, self._lasting = ExitStack(), ExitStack()
        #: Each quantized layer that was lent, and why it ran in 16 bits, as it does in ComfyUI.
        self.lent: dict[nn.Module, str | None] = {}
        self.converted: set[nn.Module] = set()

    def release(self) -> None:
        self._kept.clear()
        self._brief.close()
        self._lasting.close()

    def _cast(self, module: nn.Module) -> Loan:
        like = self._like
        cast = {"dtype": like.dtype, "bias_dtype": like.dtype, "compute_dtype": like.dtype}
        return Loan(module, device=like.device, **cast)

    def vectors(self, norm: Any) -> tuple[Tensor | None, Tensor | None]:
        """A norm's gain and bias, until ``release``."""
        if norm not in self._kept:
            if norm.weight is None or not hasattr(norm, "weight_function"):
                return norm.weight, getattr(norm, "bias", None)
            self._brief.close()
            loan = self._lasting.enter_context(self._cast(norm))
            self._kept[norm] = loan.outlasting_the_next(loan.weight, loan.bias)
        gain, bias = self._kept[norm]
        return gain, bias

    def _way(self, module: Any, tokens: int) -> tuple[str | None, bool]:
        """Why a quantized layer cannot run in 8 bits as it is, and whether it is converted."""
        reason, form = None, getattr(module, "quant_format", None)
        if form is not None:
            reason = format_obstacle(module) or call_obstacle(module, self._like)
        is_int8 = form == "int8_tensorwise" and not reason
        return reason, module in self._convertible and tokens >= CONVERTED_TOKENS and not is_int8

    def resident(self, module: Any, tokens: int) -> Linear | None:
        """As ``linear`` with ``again``, unless that would hold a copy that a bus or a cast made."""
        if module in self._kept or not hasattr(module, "weight_function"):
            return self.linear(module, tokens, again=True)
        if module.weight_function or module.bias_function or not is_on(module, self._like.device):
            return None
        reason, converts = way = self._way(module, tokens)
        is_quantized = getattr(module, "quant_format", None) is not None
        is_cast = reason if is_quantized else module.weight.dtype != self._like.dtype
        return None if is_cast and not converts else self._borrow(module, way, again=True)

    def linear(self, module: Any, tokens: int, again: bool) -> Linear:
        """``tokens`` is how many it will meet in all."""
        layer: Linear | None = self._kept.get(module)
        if layer is not None:
            return layer
        if not hasattr(module, "weight_function"):
            return Dense(module.weight, module.bias)
        return self._borrow(module, self._way(module, tokens), again)

    def _borrow(self, module: Any, way: tuple[str | None, bool], again: bool) -> Linear:
        self._brief.close()
        (reason, converts), is_quantized = way, getattr(module, "quant_format", None) is not None
        layer: Linear | None
        in_8_bits = is_quantized and not reason and not converts
        loan = borrow(module, self._like) if in_8_bits else self._cast(module)
        (self._lasting if again and not converts else self._brief).enter_context(loan)
        if in_8_bits and (layer := operands(module, loan, self._like)) is not None:
            scale = self._input_scales.setdefault(
                self._peers.get(module, module), layer.input_scale
            )
            layer = layer._replace(input_scale=scale)
        else:
            weight = loan.weight
            if isinstance(weight, comfy.ops.QuantizedTensor):
                weight = weight.dequantize()
            layer, reason = Dense(weight.to(self._like.dtype), loan.bias), reason or NOT_HANDED_OVER
        if converts:
            bias = None if layer.bias is None else layer.bias.clone()
            layer, reason = self._ops.to_int8(Dense(layer.weight, bias)), None
            self.converted.add(module)
        elif again and isinstance(layer, Dense):
            layer = Dense(*loan.outlasting_the_next(*layer))
        elif again and isinstance(layer, Layer):
            weight, scale, bias = loan.outlasting_the_next(*layer[:3])
            layer = layer._replace(weight=weight, scale=scale, bias=bias)
        if is_quantized:
            self.lent[module] = reason
        if again:
            self._kept[module] = layer
        return layer
