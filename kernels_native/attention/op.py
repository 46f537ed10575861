"""Attention with one wide head, as dispatch sees it. A problem is the head's channels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..catalog import ATTENTION_KERNELS, wide_attention
from ..op import Kernels, Op
from ..runtime import driver
from . import launch, reference, selftest


@dataclass(frozen=True, eq=False)
class AttentionKernels(Kernels):
    #: Frames, contexts and outputs: each frame's queries, over its context. A pixel's channels are
    #: query, key and value.
    attend: Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], None]
    #: Those of each of ``variants``.
    channels: tuple[int, ...] = ()

    def unsupported(self, problem: int) -> str | None:
        widths = ", ".join(map(str, self.channels))
        return None if problem in self.channels else f"the kernels take {widths} channels"

    def broken(
        self, problem: int | None, card: driver.Card, failed: Mapping[str, str]
    ) -> str | None:
        if problem is None:
            return super().broken(problem, card, failed)
        return failed.get(self.variants[self.channels.index(problem)])


_WGMMA = AttentionKernels(
    "wgmma", tuple(ATTENTION_KERNELS.values()), launch.attend_wgmma, tuple(ATTENTION_KERNELS)
)
_MMA = AttentionKernels(
    "mma",
    tuple(tile.name for tile in wide_attention.TILES.values()),
    launch.attend_mma,
    tuple(wide_attention.TILES),
)
ATTENTION = Op(
    "attention",
    (_WGMMA, _MMA),
    AttentionKernels("torch", (), reference.attend),
    selftest.CASES,
)
