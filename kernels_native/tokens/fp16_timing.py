"""Whether attention gains from fp16 sums on the user's card: timed once, and then remembered."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from .. import settings
from ..attention import FP16_ATTENTION, Fp16Problem
from ..dispatch import Timings, best_seconds, measure, ranked
from .ops import TokenOps

#: The call that is timed: four of a decoder's tiles.
_BATCH, _TOKENS, _CHANNELS = 4, 1797, 2048
#: Its q, k and v, its result, and what the call allocates.
_NEEDED_BYTES = 6 * _BATCH * _TOKENS * _CHANNELS * 2
_MARGIN = 0.85


def _timings(ops: TokenOps, head_dim: int) -> Timings:
    size = 4, _BATCH, _TOKENS, _CHANNELS // head_dim, head_dim
    generator = torch.Generator(ops.device).manual_seed(0)
    q, k, v, out = torch.randn(size, dtype=ops.dtype, device=ops.device, generator=generator)

    def timing(fp16_accumulate: bool) -> Callable[[], float]:
        attention = replace(ops, fp16_accumulate=fp16_accumulate).attention
        return partial(best_seconds, partial(attention, q, k, v, out, finite=True), ops.device)

    return {"fp32": timing(False), "fp16": timing(True)}


def fp16_attention_pays(ops: TokenOps, head_dim: int, *, room: int) -> bool | None:
    """Whether ``ops.attention`` can sum in fp16, and gains from it or is forced to. None if that is
    not yet known, and the timing needs more than ``room`` bytes of VRAM or a quieter card."""
    problem = Fp16Problem(head_dim, frozenset({ops.dtype}), matched=True, aligned=True)
    kernels = ops.backend.select(FP16_ATTENTION["both"], problem).kernels
    if not kernels.is_native or settings.force_fp16_accumulate():
        return kernels.is_native
    key = "attention's sums", ops.name, ops.dtype, head_dim
    has_room = room >= _NEEDED_BYTES
    seconds = measure(key, lambda: _timings(ops, head_dim) if has_room else None, ops.device)
    return None if seconds is None else ranked(seconds, _MARGIN)[0] == "fp16"
