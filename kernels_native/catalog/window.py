"""The kernels of csrc/window/: their parameter structs and tiles. Standard library only."""

from __future__ import annotations

from typing import Any

from .abi import FRAME_LAYOUT
from .params import F32, I32, I64, POINTER, Array, Struct

_QUERY_FRAMES, _KEY_FRAMES = 32, 48
_AXIS = Struct("WindowAxis", queries=I32, window=I32, offset=I32, last_start=I32)
_NEIGHBOURHOOD = Struct(
    "NeighbourhoodParams",
    query_layout=FRAME_LAYOUT,
    key_layout=FRAME_LAYOUT,
    out_layout=FRAME_LAYOUT,
    frames=_AXIS,
    rows=_AXIS,
    columns=_AXIS,
    column_tiles=I32,
    log2_tile_rows=I32,
    log2_scale=F32,
    queries=Array(POINTER, _QUERY_FRAMES),
    outputs=Array(POINTER, _QUERY_FRAMES),
    keys=Array(POINTER, _KEY_FRAMES),
    values=Array(POINTER, _KEY_FRAMES),
)
_FEED_FORWARD = Struct(
    "NarrowFeedForwardParams",
    x=POINTER,
    gate=POINTER,
    up=POINTER,
    down=POINTER,
    x_stride=I64,
    gate_stride=I32,
    up_stride=I32,
    down_stride=I32,
    tokens=I32,
    hidden=I32,
    dtype=I32,
    vectors=Array(POINTER, 3),
    vector_dtypes=Array(I32, 3),
    eps=F32,
)


def _attention(window: int, tiles: int, warps: int, stages: int, blocks: int) -> dict[str, Any]:
    return {
        "name": f"halo_window_attention_w{window}",
        "group": "window",
        "header": "window/attention_sm80.cuh",
        "kernel": f"halo::NeighbourhoodMma<{window}, {tiles}, {warps}, {stages}, {blocks}>",
        "min_capability": 80,
        "params": _NEIGHBOURHOOD,
        "threads": 32 * warps,
        "constants": {
            "Kernel::kLines": 8 * tiles,
            "Kernel::kColumns": 2 * warps,
            "Kernel::kSharedBytes": stages * 4 * (2 * warps + window - 1) * 256,
            "Kernel::Params::kQueryFrames": _QUERY_FRAMES,
            "Kernel::Params::kKeyFrames": _KEY_FRAMES,
        },
        "recordable": True,
    }


def _feed_forward(warps: int, units: int, stages: int, blocks: int) -> dict[str, Any]:
    return {
        "name": "halo_window_feed_forward",
        "group": "window",
        "header": "window/feed_forward_sm80.cuh",
        "kernel": f"halo::NarrowFeedForwardMma<{warps}, {units}, {stages}, {blocks}>",
        "min_capability": 80,
        "params": _FEED_FORWARD,
        "threads": 32 * warps,
        "constants": {
            "Kernel::kWidth": 256,
            "Kernel::kTokens": 16 * warps,
            "Kernel::kHiddenStep": units,
            "Kernel::kSharedBytes": stages * units * 3 * 512 + 2048,
        },
        "recordable": True,
    }


#: The fields of each ``Variant``. With two blocks of attention to a multiprocessor, one multiplies
#: while the other takes exponentials. All fit the shared memory of a GeForce card.
KERNELS = (
    _attention(7, tiles=2, warps=4, stages=2, blocks=2),
    _attention(11, tiles=2, warps=4, stages=2, blocks=2),
    _feed_forward(warps=8, units=32, stages=2, blocks=1),
)
