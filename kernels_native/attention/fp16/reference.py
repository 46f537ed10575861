"""Attention with fp16 sums in torch, rounded wherever the kernels round. It is slow."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

from ...catalog import fp16_attention as abi
from .spec import Fp16Sums

#: The products that one instruction adds before it rounds.
_STEP = 16
#: The scores that are held at once.
_MOST_SCORES = 1 << 22


def _rounded(x: Tensor) -> Tensor:
    return x.half().float()


def _scaled(x: Tensor, dims: tuple[int, ...], bits: int) -> tuple[Tensor, Tensor]:
    """``x`` in fp16 just under ``2 ** bits``, and the power of two by which it was divided."""
    size = x.abs().nan_to_num(0, 0).amax(dims, keepdim=True).clamp(min=2.0**-111)
    down = (torch.frexp(size).exponent - bits).float().exp2()
    return _rounded(x / down), down


def _product_in_fp16(a: Tensor, b: Tensor) -> Tensor:
    total = a.new_zeros(())
    for left, right in zip(a.split(_STEP, -1), b.split(_STEP, -2), strict=True):
        total = _rounded(total + left @ right)
    return total


def _sampled_mean(k: Tensor, triples: int) -> Tensor:
    places = [(i + 1) * abi.SAMPLE_HASH % 2**32 * len(k) >> 32 for i in range(3 * triples)]
    return k[places].unflatten(0, (triples, 3)).nanmedian(1).values.mean(0)


def _head(sums: Fp16Sums, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Takes and gives ``[tokens, width]`` in fp32."""
    tile_keys = abi.TILES.get((q.shape[1], sums), abi.TILES[128, sums]).keys
    padding = -len(k) % tile_keys

    def in_tiles(x: Tensor, value: float = 0) -> Tensor:
        return functional.pad(x, (0, 0, 0, padding), value=value).unflatten(0, (-1, tile_keys))

    is_padding = in_tiles(k.new_zeros(len(k), 1), 1).mT.bool()
    factor = scale * math.log2(math.e)
    if sums == "both":
        k, factor = (k - _sampled_mean(k, tile_keys // 4)) * factor, 1
    k, key_scale = _scaled(in_tiles(k), (1, 2), abi.OPERAND_BITS)
    v, value_scale = _scaled(in_tiles(v), (1, 2), abi.VALUE_BITS)
    results = []
    for rows in q.split(max(_MOST_SCORES // is_padding.numel(), 1)):
        rows, query_scale = _scaled(rows, (1,), abi.OPERAND_BITS)
        scores = _product_in_fp16(rows, k.mT) if sums == "both" else rows @ k.mT
        scores = (scores * (query_scale * key_scale * factor)).masked_fill(is_padding, -math.inf)
        tops = scores.amax(2, keepdim=True)
        logarithms = _rounded(scores - tops) if sums == "both" else scores - tops
        weights, shares = _rounded(logarithms.exp2()), (tops - tops.amax(0)).exp2()
        total = (weights.sum(2, keepdim=True) * shares).sum(0)
        results.append((_product_in_fp16(weights, v) * (shares / total * value_scale)).sum(0))
    return torch.cat(results)


def attend(
    sums: Fp16Sums,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    scratch: Tensor,
    scale: float,
    finite: bool,
) -> None:
    if not out.numel():
        return
    group = q.shape[2] // k.shape[2]
    for clip, head in itertools.product(range(len(q)), range(q.shape[2])):
        own = q[clip, :, head], k[clip, :, head // group], v[clip, :, head // group]
        result = _head(sums, own[0].float(), own[1].float(), own[2].float(), scale).to(out.dtype)
        out[clip, :, head] = result.nan_to_num() if finite else result
