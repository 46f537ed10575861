"""The kernels of csrc/norm_conv/: their parameter structs and sizes. Standard library only."""

from __future__ import annotations

from typing import Any

from . import abi
from .params import F32, I32, POINTER, U32, Array, Struct

FRAMES, LANE_CHANNELS, UNIT_BYTES, GROUP_UNITS = 6, 24, 1536, 512
TILE_CHANNELS, TILE_ROWS, LEAD_WARPS = 96, 8, 4
PARKED_BYTES = 4 * TILE_ROWS * abi.CONV_TILE_COLUMNS * TILE_CHANNELS
CHANNELS = tuple(LANE_CHANNELS * lanes for lanes in (4, 8, 16))
LEAD, MAIN = "halo_norm_conv_lead", "halo_norm_conv_wgmma"

AHEAD = Struct(
    "AheadParams",
    inputs=Array(POINTER, FRAMES),
    outputs=Array(POINTER, FRAMES),
    gain=POINTER,
    shift=POINTER,
    progress=POINTER,
    frame_bytes=U32,
    row_bytes=U32,
    lead_groups=U32,
    groups=U32,
    log2_lanes=I32,
    inverse_channels=F32,
    eps=F32,
    floor=F32,
    first=Array(F32, 3),
    inner=Array(F32, 2, 4),
    last=Array(F32, 3),
)
NORM_CONV = Struct("NormConvParams", conv=abi.CONV, norm=AHEAD)

_SIZES = {
    "8 * kUnitVectors": LANE_CHANNELS,
    "kUnitBytes": UNIT_BYTES,
    "kGroupUnits": GROUP_UNITS,
    "kMaxAheadChannels": max(CHANNELS),
}
_BOTH = {
    "group": "norm_conv",
    "min_capability": 90,
    "architecture_specific": True,
    "recordable": True,
}

#: The fields of each ``Variant``.
KERNELS: tuple[dict[str, Any], ...] = (
    {
        **_BOTH,
        "name": MAIN,
        "header": "norm_conv/sm90_wgmma.cuh",
        "kernel": f"halo::NormConvWgmma<{TILE_CHANNELS}, {TILE_ROWS}>",
        "params": NORM_CONV,
        "threads": 512,
        "constants": {**_SIZES, "Kernel::Conv::kParkedBytes": PARKED_BYTES},
    },
    {
        **_BOTH,
        "name": LEAD,
        "header": "norm_conv/ahead.cuh",
        "kernel": "halo::NormLead",
        "params": AHEAD,
        "threads": 32 * LEAD_WARPS,
        "constants": _SIZES,
    },
)
