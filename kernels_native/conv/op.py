"""Convolution, as dispatch sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from ..catalog import CONV_PACK, ConvTile, variants_in
from ..op import Kernels, Op
from ..runtime import driver
from . import selftest
from .configs import TiledConv, TorchConv
from .spec import ConvConfig, ConvProblem, FilterShape
from .tiles import choose_tile


@dataclass(frozen=True, eq=False)
class ConvKernels(Kernels):
    has_fp16_accumulate: bool = False

    def unsupported(self, problem: ConvProblem) -> str | None:
        if max(problem.shape.kernel) > 3 or max(problem.shape.stride) > 2:
            return "the kernels take up to 3 taps an axis and a spatial stride of 2"
        if problem.fp32_epilogue:
            return "the kernels take no fp32 residual or output"
        if problem.shape.fp16_accumulate and not self.has_fp16_accumulate:
            return f"the {self.tier} kernels do not accumulate in fp16"
        if problem.tile and problem.tile.instruction != self.tier:
            return f"the tile is for the {problem.tile.instruction} kernels"
        return None

    def broken(
        self, problem: ConvProblem | None, card: driver.Card, failed: Mapping[str, str]
    ) -> str | None:
        if problem is None:
            tiles = [name for name in self.variants if name != CONV_PACK.name]
            needed = tiles[:1] if all(name in failed for name in tiles) else []
        elif problem.tile:
            needed = [problem.tile.name]
        else:
            # A Winograd layer makes a lone frame directly.
            forms = problem.shape, replace(problem.shape, winograd_m=1)
            needed = [choose_tile(self.tier, each, card.shared_bytes).name for each in forms]
        return next((failed[name] for name in (*needed, CONV_PACK.name) if name in failed), None)

    def configure(
        self, shape: FilterShape, card: driver.Card, timed: ConvTile | None = None
    ) -> ConvConfig:
        if not self.is_native:
            return TorchConv(shape)
        timed = timed if timed and timed.instruction == self.tier else None
        return _tiled(self.tier, shape, card.shared_bytes, timed)


@lru_cache(maxsize=4096)
def _tiled(
    instruction: str, shape: FilterShape, shared_bytes: int, timed: ConvTile | None
) -> TiledConv:
    """Calls with one problem share a configuration, and so lay it out only once."""
    return TiledConv(shape, timed or choose_tile(instruction, shape, shared_bytes))


CONVOLUTION = Op(
    "convolution",
    (
        ConvKernels("wgmma", variants_in("conv_wgmma", "conv_pack")),
        ConvKernels("mma", variants_in("conv_mma", "conv_pack"), has_fp16_accumulate=True),
    ),
    ConvKernels("torch", ()),
    selftest.CASES,
)
