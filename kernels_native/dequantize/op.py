"""Decoding a packed weight, as dispatch sees it."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..catalog import dequantize as abi
from ..op import Kernels, Op
from . import launch, reference, selftest
from .spec import DequantizeProblem, PackedWeight, check


@dataclass(frozen=True, eq=False)
class DequantizeKernels(Kernels):
    def dequantize(self, weight: PackedWeight, out: Tensor) -> None:
        """Fills an ``[N, K]`` matrix. Each value is computed in fp32, and rounded once. A weight
        that has a ``fault`` raises ValueError. The kernel allocates nothing."""
        check(weight, out)
        if out.numel():
            (launch if self.is_native else reference).dequantize(weight, out)

    def unsupported(self, problem: DequantizeProblem) -> str | None:
        return problem.limit()


DEQUANTIZE_WEIGHT = Op(
    "weight dequantization",
    (DequantizeKernels("mma", (abi.NAME,)),),
    DequantizeKernels("torch", ()),
    selftest.CASES,
)
