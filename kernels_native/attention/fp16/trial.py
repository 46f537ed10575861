"""Tries fp16 sums on a sample of a call's own queries, beside the arithmetic that stock runs.

The inputs have been rounded once already, and that error counts on both sides. So the exact result
is that of inputs which could have been rounded to these: each is moved by up to half of its step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .op import Fp16AttentionKernels
from .spec import Fp16Sums

_EXPONENT_BITS = 0x7F800000
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class AttentionError(NamedTuple):
    """A distance from attention in fp32, over that result's size. It is infinite if a result is not
    finite, or if the exact one is not."""

    #: Of the whole sample.
    overall: float
    #: Of the token that is farthest, with all of its heads.
    worst_token: float

    def is_within(self, factor: float, other: AttentionError) -> bool:
        return all(a < math.inf and a <= factor * b for a, b in zip(self, other, strict=True))


def _sample(q: Tensor, count: int) -> Tensor:
    """The first token, which is often unlike the rest, and others that follow no picture's grid."""
    tokens = q.shape[1]
    if tokens <= count:
        return q
    places = torch.arange(count, device=q.device) * _GOLDEN_RATIO % 1 * tokens
    return q[:, places.long().clamp(max=tokens - 1)]


def _unrounded(x: Tensor, noise: Tensor) -> Tensor:
    wide = x.float()
    binade = (wide.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return torch.addcmul(wide, binade, noise[: len(x)], value=torch.finfo(x.dtype).eps)


def _flash(q: Tensor, k: Tensor, v: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Operands, weights and the result are rounded to ``dtype``, and all sums are in fp32."""
    q, k, v = (x.to(dtype).float() for x in (q, k, v))
    scores = scale * q @ k.T
    weights = (scores - scores.amax(1, keepdim=True)).exp_()
    return (weights.to(dtype).float() @ v / weights.sum(1, keepdim=True)).to(dtype)


def _error(result: Tensor, exact: Tensor) -> AttentionError:
    exact = exact.double()  # squares of what bf16 holds overflow fp32
    wrong, sizes = (x.flatten(2).norm(dim=2) for x in (result - exact, exact))
    tiny = torch.finfo(torch.float64).tiny
    both = torch.stack((wrong.norm() / (sizes.norm() + tiny), (wrong / (sizes + tiny)).max()))
    return AttentionError(*both.nan_to_num(math.inf, math.inf).tolist())


def attention_errors(
    contenders: Iterable[Fp16AttentionKernels],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scratch: Tensor,
    scale: float,
    stock_dtype: torch.dtype,
    queries: int = 64,
) -> dict[Fp16Sums | Literal["stock"], AttentionError]:
    """The error of each contender, and of flash attention in ``stock_dtype``, on that many queries
    of every head against all keys. Results are in ``stock_dtype``, and q, k and v are only read.

    It gives the same answer each time, and waits for the card. It allocates the sample's results,
    and a few fp32 copies of one head's keys and values.
    """
    q = _sample(q, queries)
    group, width = q.shape[2] // k.shape[2], q.shape[3]
    generator = torch.Generator(q.device).manual_seed(0)
    longest = max(k.shape[1], q.shape[1] * group)
    noise = torch.rand(longest + 2, width, device=q.device, generator=generator) - 0.5
    exact = q.new_empty(q.shape, dtype=torch.float32)
    stock = q.new_empty(q.shape, dtype=stock_dtype)
    for clip, head in itertools.product(range(len(q)), range(k.shape[2])):
        own = clip, slice(None), slice(head * group, (head + 1) * group)
        given = q[own].flatten(0, 1), k[clip, :, head], v[clip, :, head]
        rows, keys, values = (_unrounded(x, noise[i:]) for i, x in enumerate(given))
        for result in (exact, stock):
            result[own] = _flash(rows, keys, values, scale, result.dtype).view(-1, group, width)
    errors: dict[Fp16Sums | Literal["stock"], AttentionError] = {"stock": _error(stock, exact)}
    for kernels in contenders:
        out = torch.empty_like(stock)
        kernels.attend(q, k, v, out, scratch, scale)
        errors[kernels.sums] = _error(out, exact)
    return errors
