"""The kernels of attention with fp16 sums: their parameters and tiles. Standard library only."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from .int8_attention import HEAD_TENSOR
from .params import F32, I32, POINTER, Struct

#: Which products are summed in fp16: both, or only that of the weights and the values.
Fp16Sums = Literal["both", "values"]

WIDTHS = (64, 128)
#: Queries and keys are scaled to under two to the first, and values to the second.
OPERAND_BITS, VALUE_BITS = 4, 8
#: Of a ``TileScales``.
SCALES_BYTES = 8
SAMPLE_HASH = 0x9E3779B1
RING_BYTES = 32 * 1024
#: As many as a multiprocessor has registers for.
RESIDENT_WARPS = 8

PARAMS = Struct(
    "Fp16AttentionParams",
    q=HEAD_TENSOR,
    k=HEAD_TENSOR,
    v=HEAD_TENSOR,
    out=HEAD_TENSOR,
    fragments=POINTER,
    scales=POINTER,
    q_dtype=I32,
    k_dtype=I32,
    v_dtype=I32,
    out_dtype=I32,
    key_heads=I32,
    group=I32,
    first_key_head=I32,
    queries=I32,
    keys=I32,
    width=I32,
    tile_keys=I32,
    key_tiles=I32,
    run=I32,
    whole_blocks=I32,
    removes_mean=I32,
    key_factor=F32,
    score_factor=F32,
    limit=F32,
    for_nan=F32,
)
ENCODE = "halo_attention_fp16_encode"


def _kernel(
    name: str, header: str, kernel: str, threads: int, constants: dict[str, int]
) -> dict[str, Any]:
    return {
        "name": name,
        "group": "attention_fp16",
        "header": f"attention/fp16_{header}.cuh",
        "kernel": f"halo::{kernel}",
        "min_capability": 80,
        "params": PARAMS,
        "threads": threads,
        "constants": {
            "kOperandBits": OPERAND_BITS,
            "kValueBits": VALUE_BITS,
            "sizeof(TileScales)": SCALES_BYTES,
            **constants,
        },
        "recordable": True,
    }


class Tile(NamedTuple):
    """The work of one thread block, in the order of the kernel's template arguments."""

    width: int
    sums: Fp16Sums
    #: In one run of fp16 sums.
    keys: int
    warps: int
    #: The columns of 16 channels that are summed at once.
    run: int
    #: The fragments of keys or values that are read before their turn.
    ahead: int

    @property
    def name(self) -> str:
        return f"halo_attention_fp16_{self.sums}_c{self.width}"

    @property
    def queries(self) -> int:
        return 32 * self.warps

    @property
    def shared_bytes(self) -> int:
        return RING_BYTES + 2 * self.queries * self.width

    def variant(self) -> dict[str, Any]:
        scores = "halo::HalfScores" if self.sums == "both" else "halo::FloatScores"
        kernel = f"Fp16Attention<{', '.join(map(str, (self.width, scores, *self[2:])))}>"
        constants = {
            "Kernel::kQueries": self.queries,
            "Kernel::kMinBlocks": RESIDENT_WARPS // self.warps,
            "Kernel::kRingBytes": RING_BYTES,
            "Kernel::kSharedBytes": self.shared_bytes,
        }
        return _kernel(self.name, "sm80", kernel, 32 * self.warps, constants)


#: The resident blocks of each fit the shared memory of a GeForce card.
TILES = {
    (tile.width, tile.sums): tile
    for tile in (
        Tile(128, "both", keys=128, warps=8, run=1, ahead=1),
        Tile(128, "values", keys=64, warps=8, run=2, ahead=1),
        Tile(64, "both", keys=128, warps=4, run=4, ahead=2),
        Tile(64, "values", keys=128, warps=4, run=4, ahead=1),
    )
}
#: The fields of each ``Variant``.
KERNELS = (
    *(tile.variant() for tile in TILES.values()),
    _kernel(ENCODE, "encode", "Fp16Encode", 512, {"Kernel::kSampleHash": SAMPLE_HASH}),
)
