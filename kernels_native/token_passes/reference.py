"""The token passes in plain torch: in fp32, rounded once, and a few tokens at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..linear import INT8_LINEAR, Activation, Layer, Quantized
from ..linear import activate as activated
from .spec import ActivationName, HeadNorm, Norm, NormedTurn, Rope

_QUANTIZE = INT8_LINEAR.reference.quantize  # for fp8 too
_CHUNK_VALUES = 1 << 21
#: What a pass takes from torch's allocator while it runs.
TRANSIENT_BYTES = 6 * 4 * _CHUNK_VALUES


def _chunks(x: Tensor) -> Iterator[slice]:
    step = max(_CHUNK_VALUES // x.shape[1:].numel(), 1)
    return (slice(first, min(first + step, len(x))) for first in range(0, len(x), step))


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _normalised(x: Tensor, norm: Norm, rows: slice) -> Tensor:
    def of_rows(table: Tensor) -> Tensor:
        if table.dim() == 1:
            return table.float()
        tokens = torch.arange(rows.start, rows.stop, device=x.device) + norm.first_token
        return table[tokens // norm.group_tokens].float()

    values = x[rows].float()
    if norm.kind == "layer":
        values = values - values.mean(-1, keepdim=True)
    values = _rms_norm(values, norm.eps)
    if norm.gain is not None:
        values *= norm.gain
    if norm.bias is not None:
        values += norm.bias
    if norm.scale is not None:
        values *= 1 + of_rows(norm.scale)
    if norm.shift is not None:
        values += of_rows(norm.shift)
    return values


def normalise(x: Tensor, norm: Norm, out: Tensor) -> None:
    for rows in _chunks(x):
        out[rows] = _normalised(x, norm, rows)


def normalise_and_quantize(x: Tensor, norm: Norm, layer: Layer, out: Quantized) -> None:
    for rows in _chunks(x):
        part = Quantized(out.codes[rows], out.scales[rows])
        _QUANTIZE(_normalised(x, norm, rows), Activation(), layer, part)


def activate(x: Tensor, activation: ActivationName, out: Tensor) -> None:
    for rows in _chunks(x):
        out[rows] = activated(x[rows].float(), Activation(activation))


def add(values: Tensor, gate: Tensor | None, out: Tensor) -> None:
    for rows in _chunks(out):
        out[rows] += values[rows].float() if gate is None else values[rows].float() * gate


def _pairs(values: Tensor, pairing: str) -> tuple[Tensor, ...]:
    return values.chunk(2, -1) if pairing == "split" else (values[..., ::2], values[..., 1::2])


def _rotate(values: Tensor, rope: Rope, rows: slice) -> None:
    tokens, pairs = torch.arange(rows.start, rows.stop, device=values.device), rope.pairs
    positions = [(axis, tokens // axis.repeat % len(axis.cos)) for axis in rope.axes]
    cos = torch.cat([axis.cos[at].float() for axis, at in positions], 1)[:, None]
    sin = torch.cat([axis.sin[at].float() for axis, at in positions], 1)[:, None]
    a, b = _pairs(values[..., : 2 * pairs], rope.pairing)
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos


def norm_rope(q: Tensor, k: Tensor, norm: HeadNorm | None, rope: Rope | None) -> None:
    gains = (None, None) if norm is None else (norm.q_gain, norm.k_gain)
    for x, gain in zip((q, k), gains, strict=True):
        for rows in _chunks(x):
            values = x[rows].float() if norm is None else _rms_norm(x[rows].float(), norm.eps)
            if gain is not None:
                values *= gain
            if rope is not None:
                _rotate(values, rope, rows)
            x[rows] = values


def norm_turn(x: Tensor, turn: NormedTurn) -> None:
    for rows in _chunks(x):
        values = _rms_norm(x[rows].float().flatten(1), turn.eps)
        if turn.gain is not None:
            values *= turn.gain
        values, m = values.unflatten(1, x.shape[1:]), turn.matrices[rows]
        a, b = _pairs(values, turn.pairing)
        a[:], b[:] = a * m[..., 0, 0] + b * m[..., 0, 1], a * m[..., 1, 0] + b * m[..., 1, 1]
        x[rows] = values
