"""Attention with one wide head, as dispatch sees it. A problem is the head's channels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..catalog import ATTENTION_KERNELS
from ..op import Kernels, Op
from ..runtime import driver
from . import launch, reference, selftest


@dataclass(frozen=True, eq=False)
class AttentionKernels(Kernels):
    #: Frames, contexts and outputs: each frame's queries, over its context. A pixel's channels are
    #: query, key and value.
    attend: Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], None]

    def unsupported(self, problem: int) -> str | None:
        widths = " and ".join(map(str, ATTENTION_KERNELS))
        return None if problem in ATTENTION_KERNELS else f"the kernels take {widths} channels"

    def broken(
        self, problem: int | None, card: driver.Card, failed: Mapping[str, str]
    ) -> str | None:
        if problem is None:
            return super().broken(problem, card, failed)
        return failed.get(ATTENTION_KERNELS[problem])


ATTENTION = Op(
    "attention",
    (AttentionKernels("wgmma", tuple(ATTENTION_KERNELS.values()), launch.attend),),
    AttentionKernels("torch", (), reference.attend),
    selftest.CASES,
)
