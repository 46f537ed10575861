"""The convolution kernels' tiles. Standard library only."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from . import abi


@dataclass(frozen=True)
class ConvTile:
    """The work of one thread block of a convolution."""

    instruction: str  #: "wgmma" or "mma"
    channels: int
    rows: int
    #: The m of Winograd's F(m,3): output frames computed together, or 1 for a direct convolution.
    #: It is the number after "f" in the names of convolutions and norms alike.
    winograd_m: int
    fp16_accumulate: bool = False
    #: On wgmma: one frame's sums wait in shared memory, to save registers.
    parks: bool = False
    #: The rest are for mma. Its warps, along the rows and along the channels.
    warps: tuple[int, int] = (abi.CONV_TILE_WARPS, 1)
    #: The input channels in a stage.
    depth: int = abi.CONV_CHUNK
    #: Whether it also takes Winograd's F(2,3) along rows.
    row_winograd: bool = False
    #: The thread blocks that an SM has the registers for.
    blocks: int = 1
    #: The most columns of taps. A Winograd filter has exactly these.
    tap_columns: int = 3
    #: The most in its pipeline. Tiles that differ only in this share a kernel.
    stages: int = 2

    @cached_property
    def name(self) -> str:
        forms = "_c1" * (self.tap_columns == 1), "_rows" * self.row_winograd
        suffix = "".join(forms) + "_half" * self.fp16_accumulate
        sizes = f"n{self.channels}_r{self.rows}_f{self.winograd_m}"
        return f"halo_conv_{self.instruction}_{sizes}{suffix}"

    @property
    def parked_bytes(self) -> int:
        return 4 * self.rows * abi.CONV_TILE_COLUMNS * self.channels * self.parks

    def __str__(self) -> str:
        forms = ", F(2,3) along rows" * self.row_winograd + ", fp16 sums" * self.fp16_accumulate
        return f"{self.instruction} {self.rows}x{abi.CONV_TILE_COLUMNS}x{self.channels}{forms}"


_HALVED = ConvTile("mma", 32, 12, 4, warps=(4, 1), depth=16, blocks=2)
_ONE_COLUMN = ConvTile("mma", 64, 12, 4, warps=(4, 2), tap_columns=1, stages=3)

#: Of two that cost a filter the same, it gets the first, unless a timing prefers the other.
CONV_TILES = (
    ConvTile("wgmma", 32, 16, 1),
    ConvTile("wgmma", 96, 16, 1),
    ConvTile("wgmma", 128, 16, 1),
    ConvTile("wgmma", 96, 8, 2),
    ConvTile("wgmma", 128, 8, 2),
    ConvTile("wgmma", 96, 8, 4),
    ConvTile("wgmma", 64, 8, 4),
    ConvTile("wgmma", 128, 8, 4, parks=True),
    ConvTile("mma", 32, 24, 1, blocks=2),
    ConvTile("mma", 64, 24, 1),
    ConvTile("mma", 128, 16, 1, warps=(4, 2), depth=16, stages=4),
    ConvTile("mma", 32, 24, 2),
    ConvTile("mma", 32, 24, 4),
    _HALVED,
    replace(_HALVED, stages=3),
    ConvTile("mma", 32, 16, 4, row_winograd=True),
    _ONE_COLUMN,
    ConvTile("mma", 32, 24, 1, fp16_accumulate=True),
    ConvTile("mma", 32, 24, 2, fp16_accumulate=True),
    ConvTile("mma", 32, 16, 4, fp16_accumulate=True),
    ConvTile("mma", 32, 16, 4, fp16_accumulate=True, row_winograd=True),
    replace(_ONE_COLUMN, rows=8, fp16_accumulate=True),
)
