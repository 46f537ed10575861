"""8-bit attention in torch, with the kernels' roundings. It is slow: tests are its use."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from ...catalog.int8_attention import JITTER, SAMPLES, SIGN_HASH, TILE_KEYS
from ...util import round_up

_QUERIES_AT_ONCE = 1024


def _sample(x: Tensor) -> Tensor:
    runs = torch.arange(SAMPLES, device=x.device)
    return x[(runs * SAMPLES + runs * JITTER % SAMPLES) * len(x) // SAMPLES**2]


def _sizes(sample: Tensor) -> Tensor:
    sizes = sample.abs().nan_to_num(0, 0).mean(0)
    return sizes.maximum(sizes.mean() / 4).clamp(min=1e-12)


def _rotate(x: Tensor) -> Tensor:
    """An orthonormal Hadamard transform, on the largest power of two that divides the width."""
    tokens, width = x.shape
    for bit in range((width & -width).bit_length() - 1):
        a, b = x.reshape(tokens, -1, 2, 1 << bit).unbind(2)
        x = torch.stack((a + b, a - b), 2) * 0.5**0.5
    return x.reshape(tokens, width)


def _rounded(x: Tensor, *shared: int) -> Tensor:
    """After int8, under one scale along the ``shared`` axes."""
    scale = (x.abs().amax(shared, keepdim=True) / 127).clamp(min=1e-30)
    return (x / scale).round() * scale


def _attend_head(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
    keys, width = k.shape
    k = k - _sample(k).mean(0)
    signs = 1 - 2 * (torch.arange(width, device=q.device) ** 3 * SIGN_HASH >> 31 & 1)
    gain = signs * (_sizes(_sample(k)) / _sizes(_sample(q))).sqrt()
    slots = torch.arange(round_up(keys, TILE_KEYS), device=q.device)
    padded = slots.clamp(max=keys - 1)
    q = _rounded(_rotate(q * gain * scale), 1)
    # Four neighbouring keys share their scale with the four that are 16 on.
    k = _rounded(_rotate(k / gain)[padded].view(-1, 2, 4, 4, width), 1, 3, 4).view(-1, width)
    v = _rounded(v[padded].view(-1, TILE_KEYS, v.shape[1]), 1).flatten(0, 1)
    for first in range(0, len(q), _QUERIES_AT_ONCE):
        own = slice(first, first + _QUERIES_AT_ONCE)
        scores = (q[own] @ k.T).masked_fill(slots >= keys, -torch.inf).unflatten(1, (-1, TILE_KEYS))
        peaks = scores.amax(2, keepdim=True)
        weights = ((255 * (scores - peaks).exp()).round() * peaks.softmax(1)).flatten(1)
        out[own] = weights @ v / weights.sum(1, keepdim=True)


def attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scratch: Tensor, scale: float) -> None:
    if not out.numel():
        return
    for batch, head in itertools.product(range(q.shape[0]), range(q.shape[2])):
        own = (x[batch, :, head * x.shape[2] // q.shape[2]].float() for x in (q, k, v))
        queries, keys, values = own
        _attend_head(queries, keys, values, out[batch, :, head], scale)
