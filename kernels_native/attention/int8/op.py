"""8-bit attention, as dispatch sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ...op import Kernels, Op
from . import reference
from .spec import Int8Problem


@dataclass(frozen=True, eq=False)
class Int8AttentionKernels(Kernels):
    #: q, k, v, out, scratch and the scores' scale. There is no mask, and ``out`` may be ``q``.
    attend: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, float], None]

    def unsupported(self, problem: Int8Problem) -> str | None:
        return problem.limit()


INT8_ATTENTION = Op("8-bit attention", (), Int8AttentionKernels("torch", (), reference.attend), ())
