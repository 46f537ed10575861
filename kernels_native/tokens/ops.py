"""The steps of a transformer block, on ``[tokens, channels]`` matrices.

A matrix may be any view whose channels are contiguous. Results go into the views given, and
intermediates into ``scratch`` (see scratch.py), in as few tiles of tokens as it holds.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..linear import Activation, Layer, Quantized, Residual
from ..linear import reference as linear_reference
from ..token_passes import ActivationName, HeadNorm, Norm, Rope, reference
from . import attention
from .scratch import (
    feed_forward_bytes,
    linear_bytes,
    operand_bytes,
    take_matrix,
    take_quantized,
    tiles,
)
from .spec import Dense, FeedForward, Linear, LinearShape, Operand


@dataclass(frozen=True)
class TokenOps:
    name: str  #: "wgmma", "mma" or "torch"
    #: Why no faster back end is in use.
    reason: str = ""

    @property
    def is_native(self) -> bool:
        return self.name != "torch"

    @property
    def transient_bytes(self) -> int:
        """What any op but attention takes from torch's allocator while it runs."""
        return reference.TRANSIENT_BYTES

    def describe(self) -> dict[str, str]:
        """What runs each kind of op, for a report."""
        return dict.fromkeys(("passes", "linear", "attention"), "torch")

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """``out`` may be ``x``."""
        reference.normalise(x, norm, out)

    def norm_rope(self, q: Tensor, k: Tensor, norm: HeadNorm | None, rope: Rope | None) -> None:
        """In place, on ``[tokens, heads, width]`` views of one shape."""
        reference.norm_rope(q, k, norm, rope)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        *,
        scale: float | None = None,
        finite: bool = False,
    ) -> None:
        """Unmasked, on ``[batch, tokens, heads, width]`` views; ``out`` may be ``q``. ``finite``
        is ``nan_to_num`` on the result. It allocates ``attention_bytes``."""
        attention.attend(q, k, v, out, scale, finite)

    def operand(
        self,
        x: Tensor,
        layer: Linear,
        scratch: Tensor,
        *,
        norm: Norm | None = None,
        activation: ActivationName = "none",
    ) -> Operand:
        """``x`` after a norm or an activation, as the layer's GEMM reads it, in the first
        ``operand_bytes`` of the scratch. Layers that quantize alike can share it."""
        if norm is not None and activation != "none":
            raise ValueError("a linear layer's input takes a norm or an activation, and not both")
        if isinstance(layer, Layer):
            codes = take_quantized(scratch, len(x), layer)
            if norm is None:
                linear_reference.quantize(x, Activation(activation), layer, codes)
            else:
                reference.normalise_and_quantize(x, norm, layer, codes)
            return codes
        if norm is None and activation == "none":
            return x
        values, _ = take_matrix(scratch, len(x), layer.weight.shape[1], x.dtype)
        if norm is None:
            reference.activate(x, activation, values)
        else:
            reference.normalise(x, norm, values)
        return values

    def multiply(
        self,
        x: Operand,
        layer: Linear,
        out: Tensor,
        scratch: Tensor,
        *,
        add: bool = False,
        gate: Tensor | None = None,
    ) -> None:
        """The GEMM of ``linear``, on what ``operand`` gave."""
        if gate is not None and not add:
            raise ValueError("a gate scales what is added to a residual, so it needs add=True")
        if isinstance(layer, Layer):
            assert isinstance(x, Quantized)
            linear_reference.multiply(x, layer, Residual(out, gate) if add else None, out)
            return
        assert isinstance(x, Tensor)
        product = take_matrix(scratch, len(out), out.shape[1], out.dtype)[0] if add else out
        _dense(x, layer, product)
        if add:
            reference.add(product, gate, out)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        out: Tensor,
        scratch: Tensor,
        *,
        norm: Norm | None = None,
        activation: ActivationName = "none",
        add: bool = False,
        gate: Tensor | None = None,
    ) -> None:
        """``out = layer(f(x))``, or with ``add``, ``out += gate * layer(f(x))``, where ``f`` is the
        norm or the activation. ``gate`` is ``[out_channels]``. Scratch is ``linear_bytes``."""
        shape, has_pass = LinearShape.of(layer), norm is not None or activation != "none"

        def needs(tokens: int) -> int:
            return linear_bytes(tokens, shape, x.dtype, norm=has_pass, add=add)

        for rows in tiles(len(x), scratch, needs):
            part, own_norm = x[rows], norm and norm.from_token(rows.start)
            operand = self.operand(part, layer, scratch, norm=own_norm, activation=activation)
            used = 0 if operand is part else operand_bytes(len(part), shape, x.dtype)
            self.multiply(operand, layer, out[rows], scratch[used:], add=add, gate=gate)

    def feed_forward(
        self,
        x: Tensor,
        layers: FeedForward,
        out: Tensor,
        scratch: Tensor,
        *,
        norm: Norm | None = None,
        add: bool = False,
        gate: Tensor | None = None,
    ) -> None:
        """As ``linear``, and ``out`` may be ``x``. Scratch is ``feed_forward_bytes``."""
        up, activation, down = layers
        shapes = [LinearShape.of(layer) for layer in up]
        widths = [shape.out_channels for shape in shapes]

        def needs(tokens: int) -> int:
            return feed_forward_bytes(tokens, shapes, LinearShape.of(down), x.dtype)

        for rows in tiles(len(x), scratch, needs):
            part, own_norm = x[rows], norm and norm.from_token(rows.start)
            hidden, rest = take_matrix(scratch, len(part), sum(widths), x.dtype)
            operand = self.operand(part, up[0], rest, norm=own_norm)
            for layer, columns in zip(up, hidden.split(widths, 1), strict=True):
                if not _share_operand(up[0], layer):
                    operand = self.operand(part, layer, rest, norm=own_norm)
                self.multiply(operand, layer, columns, rest)
            self.linear(hidden, down, out[rows], rest, activation=activation, add=add, gate=gate)


def _share_operand(a: Linear, b: Linear) -> bool:
    if isinstance(a, Layer) and isinstance(b, Layer):
        return (a.is_fp8, a.group) == (b.is_fp8, b.group) and a.input_scale is b.input_scale
    return type(a) is type(b)


def _dense(x: Tensor, layer: Dense, out: Tensor) -> None:
    if layer.bias is None:
        torch.mm(x, layer.weight.T, out=out)
    else:
        torch.addmm(layer.bias, x, layer.weight.T, out=out)


def select_tokens(
    device: torch.device, dtype: torch.dtype, quantized: tuple[torch.dtype, ...] = ()
) -> TokenOps:
    """The fastest ops that work and that ``HALO_BACKEND`` allows, compiled and ready.
    ``quantized`` has the dtypes of the 8-bit weights that they will meet."""
    return TokenOps("torch", "the token ops have no kernels")
