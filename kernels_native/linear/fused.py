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
from .selftest import random_codes, random_scales
from .spec import Dense, Layer, Linear, Operand, Quantized, Residual

_OPERANDS = {FP16: "fp16", BF16: "bf16", torch.int8: "int8"}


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

    def takes(self, x: Tensor, layer: Dense, residual: Residual, out: Tensor) -> bool:
        return (
            self.product is not None
            and x.dtype == layer.weight.dtype == out.dtype == residual.values.dtype
            and all(map(_is_matrix, (x, layer.weight, out)))
            and is_aligned(residual.values, 8)
            and _is_vector(layer.bias)
            and _is_vector(residual.gate)
        )

    def multiply(self, x: Tensor, layer: Dense, residual: Residual, out: Tensor) -> None:
        assert self.product
        launch_product(self.product, x, layer, out, *residual)

    def takes_swiglu(self, x: Operand, gate: Linear, up: Linear, out: Tensor) -> bool:
        matrix = x.codes if isinstance(x, Quantized) else x
        return (
            self.gated is not None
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

    def layer() -> Linear:
        bias = trial.random(columns, dtype=dtype) if has_bias else None
        if tile.operands != "int8":
            return Dense(trial.random(columns, depth, dtype=dtype, deviation=depth**-0.5), bias)
        scale = random_scales(trial, columns if has_bias else 1, depth**-0.5 / 30)
        return Layer(random_codes(trial, False, columns, depth), scale, bias)

    x: Operand = trial.random(rows, depth, dtype=dtype)
    if tile.operands == "int8":
        x = Quantized(random_codes(trial, False, rows, depth), random_scales(trial, rows, 1 / 30))
    first, up = layer(), layer() if tile.swiglu else None
    out, gate = trial.output(rows, columns, dtype=dtype), None
    if has_bias and up is None:
        out.copy_(trial.random(rows, columns, dtype=dtype))
        gate = trial.random(columns, dtype=FP32)
    if trial.native:
        launch_product(tile, x, first, out, None if gate is None else out, gate, up)
    elif up is not None:
        out.copy_(functional.silu(_product(x, first)) * _product(x, up))
    else:
        out.copy_(_product(x, first) if gate is None else out + gate * _product(x, first))


def _op(dtype: torch.dtype) -> Op[FusedKernels]:
    tiles = [tile for tile in FUSED_TILES if tile.operands == _OPERANDS[dtype]]

    def kernels(instruction: str) -> FusedKernels:
        own = {tile.swiglu: tile for tile in tiles if tile.instruction == instruction}
        names = tuple(tile.name for tile in own.values())
        return FusedKernels(instruction, names, own.get(False), own.get(True))

    outputs = (FP16, BF16) if dtype == torch.int8 else (dtype, dtype)
    cases = [
        Case((tile.name,), f"{rows} rows", partial(_case, tile, rows, out))
        for tile in tiles
        for rows, out in zip((300, 70), outputs, strict=True)
    ]
    native = tuple(map(kernels, dict.fromkeys(tile.instruction for tile in tiles)))
    return Op(f"fused {_OPERANDS[dtype]} linear", native, FusedKernels("torch", ()), cases)


#: By the weights' dtype.
FUSED_LINEARS = {dtype: _op(dtype) for dtype in _OPERANDS}
