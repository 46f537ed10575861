"""GEMMs whose epilogue saves a token op a pass: SwiGLU of two layers, and 16-bit residuals."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..catalog import FUSED_TILES, LinearTile
from ..op import Kernels, Op
from ..runtime import DTYPE_CODES
from ..selftest_case import BF16, FP16, FP32, Case, Trial
from . import reference
from .launch import is_aligned, launch_product
from .selftest import CODES, code_size, random_codes, random_scales
from .spec import Dense, Layer, Linear, LowRank, Operand, Quantized, Residual


def _is_matrix(matrix: Tensor) -> bool:
    """Whether a tensor map can describe it."""
    return is_aligned(matrix, 16 // matrix.element_size()) and matrix.stride(0) >= matrix.shape[1]


def _is_vector(vector: Tensor | None) -> bool:
    return vector is None or (vector.is_contiguous() and vector.dtype in DTYPE_CODES)


def _layout(layer: Linear) -> tuple[object, ...]:
    weight, bias = layer.weight, layer.bias
    scales = layer.scale.numel() if isinstance(layer, Layer) else None
    return weight.dtype, weight.shape, weight.stride(), None if bias is None else bias.dtype, scales


@dataclass(frozen=True, eq=False)
class FusedKernels(Kernels):
    """For one dtype of weights. What these do not take is a plain GEMM and a pass.

    A quantized layer is one that ``LinearKernels.prepare`` returned.
    """

    product: LinearTile | None = None
    gated: LinearTile | None = None

    def takes(self, x: Tensor, layer: Dense, residual: Residual | None, out: Tensor) -> bool:
        added, gate = residual or (out, None)
        return (
            self.product is not None
            and x.dtype == layer.weight.dtype == out.dtype == added.dtype
            and all(map(_is_matrix, (x, layer.weight, out)))
            and is_aligned(added, 8)
            and _is_vector(layer.bias)
            and _is_vector(gate)
        )

    def multiply(
        self, x: Tensor, layer: Dense, residual: Residual | None, out: Tensor, side: Tensor | None
    ) -> None:
        """``side`` is the first product of the layer's side path."""
        assert self.product
        added, gate = residual or (None, None)
        launch_product(self.product, x, layer, out, added, gate, side=side)

    def takes_swiglu(self, x: Operand, gate: Linear, up: Linear, out: Tensor) -> bool:
        matrix = x.codes if isinstance(x, Quantized) else x
        return (
            self.gated is not None
            and gate.low_rank is None
            and up.low_rank is None
            and _layout(gate) == _layout(up)
            and out.element_size() == 2
            and all(map(_is_matrix, (matrix, gate.weight, up.weight, out)))
            and _is_vector(gate.bias)
            and _is_vector(up.bias)
        )

    def swiglu(self, x: Operand, gate: Linear, up: Linear, out: Tensor) -> None:
        assert self.gated
        launch_product(self.gated, x, gate, out, up=up)


def _product(x: Operand, layer: Linear) -> Tensor:
    """The reference, in fp32."""
    if isinstance(x, Quantized) and isinstance(layer, Layer):
        out = x.scales.new_empty((len(x.scales), len(layer.weight)))
        reference.multiply(x, layer, None, out)
        return out
    assert isinstance(x, Tensor)
    bias = None if layer.bias is None else layer.bias.float()
    return functional.linear(x.float(), layer.weight.float(), bias)


def _case(tile: LinearTile, rows: int, dtype: torch.dtype, trial: Trial) -> None:
    columns, depth, has_bias = 328, 400, rows > 128
    codes = CODES.get(tile.operands)

    def layer() -> Linear:
        bias = trial.random(columns, dtype=dtype) if has_bias else None
        if codes is None:
            return Dense(trial.random(columns, depth, dtype=dtype, deviation=depth**-0.5), bias)
        scale = random_scales(trial, columns if has_bias else 1, depth**-0.5 / code_size(codes))
        return Layer(random_codes(trial, codes, columns, depth), scale, bias)

    x: Operand = trial.random(rows, depth, dtype=dtype)
    if codes is not None:
        x = Quantized(
            random_codes(trial, codes, rows, depth),
            random_scales(trial, rows, 1 / code_size(codes)),
        )
    first, up = layer(), layer() if tile.swiglu else None
    out, gate = trial.output(rows, columns, dtype=dtype), None
    if has_bias and up is None:
        out.copy_(trial.random(rows, columns, dtype=dtype))
        gate = trial.random(columns, dtype=FP32)
    side = factor = None
    if not has_bias and up is None:
        side = trial.random(rows, 80, dtype=dtype)
        factor = trial.random(columns, 80, dtype=dtype, deviation=0.1)
        first = first._replace(low_rank=LowRank(first.weight[:80], factor))
    if trial.native:
        launch_product(tile, x, first, out, None if gate is None else out, gate, up, side)
    elif up is not None:
        out.copy_(functional.silu(_product(x, first)) * _product(x, up))
    elif side is not None and factor is not None:
        out.copy_(_product(x, first) + _product(side, Dense(factor)))
    elif gate is not None:
        out.copy_(out + gate * _product(x, first))


def _op(operands: str, *outputs: torch.dtype) -> Op[FusedKernels]:
    tiles = [tile for tile in FUSED_TILES if tile.operands == operands]

    def kernels(instruction: str) -> FusedKernels:
        own = {tile.swiglu: tile for tile in tiles if tile.instruction == instruction}
        names = tuple(tile.name for tile in own.values())
        return FusedKernels(instruction, names, own.get(False), own.get(True))

    cases = [
        Case((tile.name,), f"{rows} rows", partial(_case, tile, rows, out))
        for tile in tiles
        for rows, out in zip((300, 70), outputs, strict=True)
    ]
    native = tuple(map(kernels, dict.fromkeys(tile.instruction for tile in tiles)))
    return Op(f"fused {operands} linear", native, FusedKernels("torch", ()), cases)


#: By the weights' dtype.
FUSED_LINEARS = {
    FP16: _op("fp16", FP16, FP16),
    BF16: _op("bf16", BF16, BF16),
    torch.int8: _op("int8", FP16, BF16),
}
FP16_SUMS_SWIGLU = _op("fp16_sums", FP16, BF16)
