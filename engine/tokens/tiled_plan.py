"""Plans a tiled program: a loop over groups of tiles, each of which passes a layer together."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ...kernels_native.tokens import attention_bytes, feed_forward_bytes, linear_bytes
from ...kernels_native.util import ceil_div, round_up
from ..ir import Size
from .memory import Memory, aligned, staging_in, staging_out
from .plan import TokenPlan
from .programs import TiledProgram
from .stages import Attention, FeedForward
from .target import TokenTarget
from .tiles import Cut

# In tokens. A group this large hides the fetch of offloaded weights, even on a fast card.
_GROUP_TOKENS = 40_000
# The tokens of a GEMM: where it reaches its full rate, and then ever fewer.
_BATCH_TOKENS = (13_000, 7_500, 4_000, 1)
# What a GEMM's start and end cost, and what borrowing the weights does, in tokens.
_BATCH_COST, _GROUP_COST = 300, 2000
# Stock's int8 attention copies q, k and v, in whole blocks of keys.
_INT8_KEY_BLOCK = 128


@dataclass(frozen=True, eq=False)
class TiledPlan(TokenPlan):
    program: TiledProgram
    #: The tiles whose streams are held at once, and that one loan of a layer serves.
    group: int
    #: The tiles of a feed-forward's GEMMs. An attention takes less memory, and twice as many.
    batch: int

    @cached_property
    def cut(self) -> Cut:
        return self.program.tiles.cut(self.size)

    @property
    def tokens(self) -> int:
        """Of a tile."""
        return math.prod(self.cut.tile) + self.program.registers[1]

    @property
    def attention_batch(self) -> int:
        return ceil_div(self.group, ceil_div(self.group, 2 * self.batch))

    @cached_property
    def memory(self) -> Memory:
        program, cut, head = self.program, self.cut, self.program.head
        item, stages = self.target.dtype.itemsize, set(program.stages)
        patches = self.tokens * head.linear.outputs * item
        scratch, transient = zip(*map(self._needs, stages), strict=True)
        regions = {
            "stream": self.group * self.tokens * program.embed.linear.outputs * item,
            "canvas": math.prod(cut.canvas) * head.channels * item,
            "patches": patches,
            # The head rearranges its patches here.
            "scratch": max(*scratch, patches),
        }
        chunk = self.size._replace(frames=cut.tile.frames)
        staging = staging_in(chunk, program.in_channels), staging_out(cut.picture, head.channels)
        return Memory(aligned(regions.items()), max(transient), *staging)

    def _needs(self, stage: Attention | FeedForward) -> tuple[int, int]:
        """Its scratch; and its transient bytes, among which are copies of offloaded weights."""
        dtype = self.target.dtype
        weights = sum(linear.weights for linear in stage.linears) * dtype.itemsize
        if isinstance(stage, FeedForward):
            up, tokens = [linear.shape for linear in stage.up], self.batch * self.tokens
            return feed_forward_bytes(tokens, up, stage.down.shape, dtype), weights
        batch, width = self.attention_batch, stage.out.inputs // stage.heads
        tokens = batch * self.tokens
        own = tokens * stage.qkv.outputs * dtype.itemsize
        own += linear_bytes(tokens, stage.out.shape, dtype, norm=True, add=True)
        taken = attention_bytes(batch, self.tokens, stage.heads, width, dtype)
        if stage.in_int8:
            taken += batch * round_up(self.tokens, _INT8_KEY_BLOCK) * stage.qkv.outputs
        return own, weights + taken

    @property
    def cost(self) -> float:
        return 1 + (_BATCH_COST / self.batch + _GROUP_COST / self.group) / self.tokens

    def __str__(self) -> str:
        return f"{self.group} of the model's own tiles at a time, in batches of {self.batch}"


def candidates(
    program: TiledProgram, size: Size, clips: int, target: TokenTarget
) -> Iterator[TiledPlan]:
    """A tile of a batch takes many times the memory of one that waits, so batches shrink first."""
    one = TiledPlan(size, target, program, 1, 1)
    in_a_chunk, wanted = one.cut.tiles_in_a_chunk, ceil_div(_GROUP_TOKENS, one.tokens)
    # Whole chunks, or equal parts of one, so that frames leave as the next group begins.
    parts, chunks = max(in_a_chunk // wanted, 1), ceil_div(wanted, in_a_chunk)
    group = ceil_div(in_a_chunk, parts) * min(chunks, clips * one.cut.chunks)
    for tokens in _BATCH_TOKENS:
        batch = min(max(tokens // one.tokens, 1), group)
        yield TiledPlan(size, target, program, group, batch)
    while group > 1:
        group = ceil_div(group, 2)
        yield TiledPlan(size, target, program, group, 1)
