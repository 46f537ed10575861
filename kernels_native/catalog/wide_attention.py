"""The kernels of csrc/attention/sm80_mma.cuh: their parameters and tiles. Standard library only."""

from __future__ import annotations

from typing import Any, NamedTuple

from .params import F32, I32, POINTER, Array, Struct

JOBS = 16
PARAMS = Struct(
    "WideAttentionParams",
    frames=Array(POINTER, JOBS),
    contexts=Array(POINTER, JOBS),
    outputs=Array(POINTER, JOBS),
    queries=I32,
    keys=I32,
    dtype=I32,
    log2_scale=F32,
)
_WARPS = 8


class Tile(NamedTuple):
    """The work of one thread block, in the order of the kernel's template arguments."""

    channels: int
    #: The warps that share a query's channels.
    slices: int
    #: Of 16 queries, in each warp.
    tiles: int
    #: In a stage.
    keys: int
    stages: int

    @property
    def name(self) -> str:
        return f"halo_attention_mma_c{self.channels}"

    @property
    def queries(self) -> int:
        return _WARPS // self.slices * self.tiles * 16

    @property
    def shared_bytes(self) -> int:
        exchange = self.queries * (self.keys * (4 * self.slices + 2) + 12)
        return self.stages * self.keys * 2 * self.channels + exchange

    def variant(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "group": "attention_mma",
            "header": "attention/sm80_mma.cuh",
            "kernel": f"halo::AttentionMma<{', '.join(map(str, self))}>",
            "min_capability": 80,
            "params": PARAMS,
            "threads": 32 * _WARPS,
            "constants": {
                "Kernel::kQueries": self.queries,
                "Kernel::kSharedBytes": self.shared_bytes,
            },
        }


#: By the head's channels. Each has as many queries as registers hold, since every block reads all
#: keys and values. All fit the shared memory of a GeForce card.
TILES = {
    tile.channels: tile
    for tile in (
        Tile(384, slices=4, tiles=2, keys=32, stages=2),
        Tile(512, slices=4, tiles=2, keys=16, stages=4),
        Tile(640, slices=8, tiles=3, keys=16, stages=3),
        Tile(1024, slices=8, tiles=2, keys=16, stages=2),
    )
}
#: The fields of each ``Variant``.
KERNELS = tuple(tile.variant() for tile in TILES.values())
