"""Launches the two kernels of attention with fp16 sums (csrc/attention/fp16_*.cuh)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...catalog import fp16_attention as abi
from ...runtime import DTYPE_CODES, card, launch
from ...util import ceil_div
from ..views import head_tensor
from .spec import Fp16Sums, fp16_scratch_bytes, head_bytes


def _heads_at_once(tile: abi.Tile, heads: int, keys: int, scratch: Tensor) -> int:
    """Equal parts of the heads, as few as the scratch allows."""
    most = (scratch.nbytes - abi.RING_BYTES) // head_bytes(tile, keys)
    if most < 1 or scratch.data_ptr() % 16:
        needed = fp16_scratch_bytes(1, keys, tile.width)
        raise ValueError(
            f"attention with fp16 sums needs {needed} bytes of scratch that start on 16 bytes"
        )
    return ceil_div(heads, ceil_div(heads, most))


def _halved_blocks(tile: abi.Tile, blocks: int, device: torch.device) -> int:
    """A last wave that would leave half of the card idle is cut into blocks of half the size.
    Blocks that share a multiprocessor are that small already."""
    wave = card(device.index).multiprocessors
    return blocks % wave if tile.warps == abi.RESIDENT_WARPS and 2 * (blocks % wave) <= wave else 0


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
    (batch, keys, key_heads, width), queries = k.shape, q.shape[1]
    tile, group = abi.TILES[width, sums], q.shape[2] // key_heads
    key_tiles = ceil_div(keys, tile.keys)
    at_once = _heads_at_once(tile, batch * key_heads, keys, scratch)
    # Scores in fp16 need a power of two for their factor. In fp32 they leave the keys unrounded.
    log2_scale = scale * math.log2(math.e)
    score_factor = 1 if sums == "both" else abs(log2_scale) or 1
    key_factor = log2_scale / score_factor
    for first in range(0, batch * key_heads, at_once):
        count = min(at_once, batch * key_heads - first)
        blocks = count * group * ceil_div(queries, tile.queries)
        halved = _halved_blocks(tile, blocks, q.device)
        params = abi.PARAMS.pack(
            q=head_tensor(q),
            k=head_tensor(k),
            v=head_tensor(v),
            out=head_tensor(out),
            fragments=scratch.data_ptr(),
            scales=scratch.data_ptr() + count * key_tiles * 4 * tile.keys * width,
            q_dtype=DTYPE_CODES[q.dtype],
            k_dtype=DTYPE_CODES[k.dtype],
            v_dtype=DTYPE_CODES[v.dtype],
            out_dtype=DTYPE_CODES[out.dtype],
            key_heads=key_heads,
            group=group,
            first_key_head=first,
            queries=queries,
            keys=keys,
            width=width,
            tile_keys=tile.keys,
            key_tiles=key_tiles,
            run=tile.run,
            whole_blocks=blocks - halved,
            removes_mean=sums == "both",
            key_factor=key_factor,
            score_factor=score_factor,
            limit=torch.finfo(out.dtype).max if finite else math.inf,
            for_nan=0 if finite else math.nan,
        )
        threads = tile.keys * width // 32
        launch(abi.ENCODE, q.device, (count * key_tiles, 1, 1), params, threads=threads)
        launch(tile.name, q.device, (blocks + halved, 1, 1), params, shared_bytes=tile.shared_bytes)
