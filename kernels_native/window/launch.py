"""Launches neighbourhood attention and the narrow feed-forward (csrc/window/)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from ..catalog import VARIANTS, Struct
from ..runtime import DTYPE_CODES, address, addresses, launch, layout
from ..util import ceil_div
from .spec import HEAD_CHANNELS, FeedForwardJob, NeighbourhoodJob, reach

#: By the most columns of a window, in rising order.
ATTENTION_KERNELS = {columns: f"halo_window_attention_w{columns}" for columns in (7, 11)}
FEED_FORWARD_KERNEL = "halo_window_feed_forward"
#: The most frames and rows of a window. The table of keys holds this many beyond the queries'.
_LONGEST_WINDOW = 17


def _constant(kernel: str, name: str) -> int:
    return VARIANTS[kernel].constants[f"Kernel::{name}"]


def _struct(kernel: str, field: str | None = None) -> Struct:
    params = VARIANTS[kernel].params
    found = params.fields[field] if params and field else params
    assert isinstance(found, Struct)
    return found


def attention_kernel(window: Sequence[int]) -> str | None:
    if max(window) > _LONGEST_WINDOW:
        return None
    return next((name for most, name in ATTENTION_KERNELS.items() if window[2] <= most), None)


def has_feed_forward(width: int, hidden: int) -> bool:
    name = FEED_FORWARD_KERNEL
    if width != _constant(name, "kWidth"):
        return False
    return hidden % _constant(name, "kHiddenStep") == 0


def _require_aligned(what: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    """The tensors must share their strides, and be readable 16 bytes at a time."""
    strides = tensors[0].stride()
    if any(t.dtype != like.dtype or t.stride() != strides for t in tensors):
        raise ValueError(f"{what} must all be {like.dtype}, with the strides {strides}")
    if (
        strides[-1] != 1
        or any(s % 8 for s in strides[:-1])
        or any(a % 16 for a in addresses(tensors))
    ):
        raise ValueError(f"{what} need contiguous channels that start on multiples of 16 bytes")


@lru_cache(maxsize=256)
def _tile_rows(lines: int, frames: int, rows: int, window: tuple[int, ...]) -> int:
    """How many rows of each frame a block's lines should be, to read the fewest lines of keys."""

    def key_lines(tile_rows: int) -> int:
        axes = zip((frames, rows), (lines // tile_rows, tile_rows), window[:2], strict=True)
        return math.prod(ceil_div(n, tile) * (min(n, tile) + w - 1) for n, tile, w in axes)

    return min((1 << power for power in range(lines.bit_length())), key=key_lines)


def attend(job: NeighbourhoodJob) -> None:
    first = job.queries[0]
    (all_frames, *frame_axis), *others = job.spans()
    window = (frame_axis[1], *(span[2] for span in others))
    name = attention_kernel(window)
    assert name, f"no kernel takes a window of {window}"
    _require_aligned("queries", job.queries, first)
    _require_aligned("outputs", job.outputs, first)
    _require_aligned("keys and values", [*job.keys, *job.values], first)

    rows, width, channels = first.shape
    lines, most = _constant(name, "kLines"), _constant(name, "Params::kQueryFrames")
    column_tiles = ceil_div(width, _constant(name, "kColumns"))
    skipped_rows = reach(*others[0]).start - job.key_origin[1]
    skipped_bytes = skipped_rows * job.keys[0].stride(0) * first.itemsize

    def axis(queries: range, length: int, size: int) -> bytes:
        # Counted from the first key in reach, the steps of a long clip all look alike.
        seen = reach(queries, length, size)
        offset = queries.start - size // 2 - seen.start
        return _struct(name, "frames").pack(
            queries=len(queries), window=size, offset=offset, last_start=len(seen) - size
        )

    for at in range(0, len(all_frames), most):
        own = slice(at, at + most)
        frames = all_frames[own]
        seen = reach(frames, *frame_axis)
        held = slice(seen.start - job.key_origin[0], seen.stop - job.key_origin[0])
        tile_rows = _tile_rows(lines, len(frames), rows, window)
        params = _struct(name).pack(
            query_layout=layout(first),
            key_layout=layout(job.keys[0]),
            out_layout=layout(job.outputs[0]),
            frames=axis(frames, *frame_axis),
            rows=axis(*others[0]),
            columns=axis(*others[1]),
            column_tiles=column_tiles,
            log2_tile_rows=tile_rows.bit_length() - 1,
            log2_scale=job.scale * math.log2(math.e),
            queries=addresses(job.queries[own]),
            outputs=addresses(job.outputs[own]),
            keys=[start + skipped_bytes for start in addresses(job.keys[held])],
            values=[start + skipped_bytes for start in addresses(job.values[held])],
        )
        # Blocks that run together are neighbours in rows and frames, which share the most keys.
        grid = (
            ceil_div(rows, tile_rows),
            ceil_div(len(frames), lines // tile_rows),
            column_tiles * (channels // HEAD_CHANNELS),
        )
        launch(name, first.device, grid, params, shared_bytes=_constant(name, "kSharedBytes"))


def feed_forward(job: FeedForwardJob) -> None:
    name, x = FEED_FORWARD_KERNEL, job.x
    for matrix in (x, job.gate, job.up, job.down):
        _require_aligned("a feed-forward's matrices", [matrix], x)
    vectors = job.gain, job.scale, job.shift
    params = _struct(name).pack(
        x=address(x),
        gate=address(job.gate),
        up=address(job.up),
        down=address(job.down),
        x_stride=x.stride(0) * x.itemsize,
        gate_stride=job.gate.stride(0) * x.itemsize,
        up_stride=job.up.stride(0) * x.itemsize,
        down_stride=job.down.stride(0) * x.itemsize,
        tokens=len(x),
        hidden=len(job.gate),
        dtype=DTYPE_CODES[x.dtype],
        vectors=addresses(vectors),
        vector_dtypes=[0 if vector is None else DTYPE_CODES[vector.dtype] for vector in vectors],
        eps=job.eps,
    )
    grid = (ceil_div(len(x), _constant(name, "kTokens")), 1, 1)
    launch(name, x.device, grid, params, shared_bytes=_constant(name, "kSharedBytes"))
