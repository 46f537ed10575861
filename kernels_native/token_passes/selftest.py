"""The self-test's cases for the token passes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ..catalog import TOKEN_MAP, TOKEN_NORMS, TOKEN_ROPE, TOKEN_TURN
from ..linear import FP8, Layer, quantized_output
from ..selftest_case import BF16, FP16, FP32, Case, Trial, dtype_name
from . import launch, reference
from .spec import ActivationName, HeadNorm, Norm, NormedTurn, Rope, RopeAxis

_Kind = Literal["rms", "layer"]
_TOKENS, _GROUP_TOKENS = 35, 8


def _norm(trial: Trial, kind: _Kind, channels: int, dtype: torch.dtype) -> Norm:
    gain = trial.random(channels, dtype=dtype)
    if kind == "rms":
        return Norm(kind, 0.5, gain)
    bias = trial.random(channels, dtype=FP32)
    scale, shift = trial.random(5, 2, channels, dtype=BF16 if dtype == FP16 else FP32).unbind(1)
    return Norm(kind, 0.5, gain, bias, scale, shift, _GROUP_TOKENS, first_token=3)


def _normalise(
    output: str,
    kind: _Kind,
    channels: int,
    group: int,
    dtype: torch.dtype,
    trial: Trial,
) -> None:
    passes = launch if trial.native else reference
    x = trial.random(_TOKENS, channels + 8, dtype=dtype, deviation=2, mean=1)[:, 8:]
    norm = _norm(trial, kind, channels, dtype)
    if output == "values":
        passes.normalise(x, norm, trial.output(_TOKENS, channels, dtype=dtype))
        return
    weight = x.new_empty((1, channels), dtype=FP8 if output == "fp8" else torch.int8)
    scale = trial.random(1, dtype=FP32, deviation=0.001, mean=0.013)
    layer = Layer(weight, scale, None, group, scale if output == "fp8" and group else None)
    with quantized_output(trial, _TOKENS, layer) as out:
        passes.normalise_and_quantize(x, norm, layer, out)


def _norm_cases(output: str) -> Iterator[Case]:
    # Tokens that share a warp, fill one, and take a block.
    forms: tuple[tuple[_Kind, int, int, torch.dtype], ...] = (
        ("rms", 48, 0, FP16),
        ("layer", 320, 64, BF16),
        ("rms", 1024, 256, BF16),
        ("layer", 2304, 256, FP16),
    )
    for kind, channels, group, dtype in forms:
        yield Case(
            (TOKEN_NORMS[output].name,),
            f"{kind} norm of {channels} {dtype_name(dtype)} channels",
            partial(_normalise, output, kind, channels, group, dtype),
            tolerance=0.02 if output == "values" else 1e-3,
        )


def _activate(activation: ActivationName, dtype: torch.dtype, trial: Trial) -> None:
    x = trial.random(_TOKENS, 328 * (1 + (activation == "swiglu")), dtype=dtype, deviation=2)
    out = trial.output(_TOKENS, 328, dtype=dtype)
    (launch if trial.native else reference).activate(x, activation, out)


def _add(gate: torch.dtype | None, dtype: torch.dtype, trial: Trial) -> None:
    values, out = trial.random(_TOKENS, 328, dtype=dtype), trial.output(_TOKENS, 328, dtype=dtype)
    out.copy_(trial.random(_TOKENS, 328, dtype=dtype))
    factors = trial.random(328, dtype=gate) if gate else None
    (launch if trial.native else reference).add(values, factors, out)


def _rope(
    pairing: Literal["split", "adjacent"], width: int, dtype: torch.dtype, trial: Trial
) -> None:
    def axis(positions: int, pairs: int, repeat: int, table: torch.dtype) -> RopeAxis:
        cos, sin = trial.random(positions, pairs, 2, dtype=table).unbind(2)
        return RopeAxis(cos, sin, repeat)

    both = trial.output(_TOKENS, 5, 2 * width, dtype=dtype)
    both.copy_(trial.random(*both.shape, dtype=dtype, deviation=2))
    gains: list[Tensor | None] = [None, None]
    axes = [axis(7, 24, 1, dtype)]
    if pairing == "adjacent":
        gains = [trial.random(width, dtype=dtype), trial.random(width, dtype=FP32)]
        axes = [axis(3, 6, 12, FP32), axis(4, 13, 3, FP32), axis(3, 13, 1, FP32)]
    norm, rope = HeadNorm(0.5, *gains), Rope(pairing, tuple(axes))
    (launch if trial.native else reference).norm_rope(
        both[..., :width], both[..., width:], norm, rope
    )


def _turn(
    pairing: Literal["split", "adjacent"], dtype: torch.dtype, table: torch.dtype, trial: Trial
) -> None:
    heads, width = (11, 96) if pairing == "split" else (6, 32)
    x = trial.output(_TOKENS, heads, width, dtype=dtype)
    x.copy_(trial.random(*x.shape, dtype=dtype, deviation=2))
    matrices = trial.random(_TOKENS, heads if table != FP32 else 1, width // 2, 2, 2, dtype=table)
    turn = NormedTurn(0.5, trial.random(heads * width, dtype=table), matrices, pairing)
    (launch if trial.native else reference).norm_turn(x, turn)


CASES = [
    *(case for output in TOKEN_NORMS for case in _norm_cases(output)),
    Case((TOKEN_MAP.name,), "GELU in bf16", partial(_activate, "gelu_tanh", BF16)),
    Case((TOKEN_MAP.name,), "SwiGLU in fp16", partial(_activate, "swiglu", FP16)),
    Case((TOKEN_MAP.name,), "a gated residual in fp16", partial(_add, FP32, FP16)),
    Case((TOKEN_MAP.name,), "a residual in bf16", partial(_add, None, BF16)),
    Case((TOKEN_ROPE.name,), "split pairs in fp16", partial(_rope, "split", 64, FP16)),
    Case((TOKEN_ROPE.name,), "adjacent pairs in bf16", partial(_rope, "adjacent", 80, BF16)),
    Case((TOKEN_TURN.name,), "split pairs in bf16", partial(_turn, "split", BF16, BF16)),
    Case((TOKEN_TURN.name,), "adjacent pairs in fp16", partial(_turn, "adjacent", FP16, FP32)),
]
