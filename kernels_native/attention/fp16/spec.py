"""Which calls of attention with fp16 sums the kernels take, and the scratch that they need."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...catalog import fp16_attention as abi
from ...util import ceil_div
from ..views import is_aligned

Fp16Sums = abi.Fp16Sums


class Fp16Problem(NamedTuple):
    """What decides whether the kernels take a call. Its lengths do not."""

    width: int
    #: Each of the four tensors may have its own.
    dtypes: frozenset[torch.dtype]
    #: There are keys, with as many values, and each of their heads serves as many query heads.
    matched: bool
    aligned: bool

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Fp16Problem:
        batch, _, heads, width = q.shape
        keys, key_heads = max(k.shape[1], 1), max(k.shape[2], 1)
        return cls(
            width,
            frozenset(x.dtype for x in (q, k, v, out)),
            k.shape == v.shape == (batch, keys, key_heads, width)
            and heads % key_heads == 0
            and out.shape == q.shape,
            all(map(is_aligned, (q, k, v, out))),
        )

    def limit(self) -> str | None:
        """Why the kernels do not take it, if they do not."""
        takes = "attention with fp16 sums takes"
        if self.width not in abi.WIDTHS:
            widths = " or ".join(map(str, abi.WIDTHS))
            return f"{takes} heads of {widths} channels, and these have {self.width}"
        if others := self.dtypes - {torch.float16, torch.bfloat16}:
            return f"{takes} fp16 and bf16, and the call has {min(map(str, others))}"
        if not self.matched:
            return f"{takes} keys and values of one shape, whose heads divide the queries'"
        if not self.aligned:
            return f"{takes} contiguous heads that start on 16 bytes"
        return None


def head_bytes(tile: abi.Tile, keys: int) -> int:
    """The scratch for one head's keys and values."""
    return ceil_div(keys, tile.keys) * (4 * tile.keys * tile.width + abi.SCALES_BYTES)


def fp16_scratch_bytes(key_heads: int, keys: int, width: int) -> int:
    """The scratch in which either arithmetic takes ``key_heads`` heads of keys at a time, counted
    through the whole batch. One is enough for any call, and gives the same bits. It is faster to
    hold as many as fill the card several times over, at 256 queries to a multiprocessor."""
    tiles = (tile for tile in abi.TILES.values() if tile.width == width)
    # The kernel fetches up to a ring past the last tile, and uses none of it.
    return key_heads * max((head_bytes(tile, keys) for tile in tiles), default=0) + abi.RING_BYTES
