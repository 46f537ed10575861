"""How many rows to give each launch of a chain of GEMMs."""

from __future__ import annotations

from functools import lru_cache

from ..catalog import LINEAR_TILE_ROWS
from ..util import ceil_div

_ROW_STEP = 2 * LINEAR_TILE_ROWS
_TILE_COLUMNS = 256
#: What a GEMM's launch, prologue and epilogue cost, in the K that a wave covers meanwhile.
_LAUNCH_DEPTH = 3072


@lru_cache(maxsize=256)
def tile_rows(
    rows: int, most: int, gemms: tuple[tuple[int, ...], ...], multiprocessors: int
) -> int:
    """The tile of at most ``most`` rows that loses least to wave quantization.

    ``gemms`` has each weight's ``[N, K]``. A wave is one thread block on each multiprocessor.
    """

    def cost(height: int) -> int:
        row_tiles = ceil_div(height, _ROW_STEP) * (_ROW_STEP // LINEAR_TILE_ROWS)
        return sum(
            ceil_div(row_tiles * ceil_div(columns, _TILE_COLUMNS), multiprocessors) * depth
            + _LAUNCH_DEPTH
            for columns, depth in gemms
        )

    def total(height: int) -> int:
        whole, rest = divmod(rows, height)
        return whole * cost(height) + (cost(rest) if rest else 0)

    if rows <= max(most, _ROW_STEP):
        return rows
    return min(range(_ROW_STEP, max(most, _ROW_STEP) + 1, _ROW_STEP), key=total)
