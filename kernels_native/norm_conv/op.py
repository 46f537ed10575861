"""A norm with its convolution, as dispatch sees them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..catalog import norm_conv as abi
from ..catalog import variants_in
from ..conv import ConvConfig, TiledConv
from ..norm import NormShape
from ..op import Kernels, Op
from . import launch, reference, selftest
from .spec import NormConvJob


class NormConvProblem(NamedTuple):
    norm: NormShape
    #: Of the norm's input.
    dtype: torch.dtype
    config: ConvConfig


@dataclass(frozen=True, eq=False)
class NormConvKernels(Kernels):
    run: Callable[[NormConvJob], None]

    def unsupported(self, problem: NormConvProblem) -> str | None:
        norm, dtype, config = problem
        if (norm.kind, norm.silu, dtype) != ("rms", True, torch.bfloat16):
            return "the kernel takes an RMS norm of bf16, with SiLU"
        if config.shape.in_channels not in abi.CHANNELS:
            return f"the kernel takes frames of {abi.CHANNELS} channels"
        if not (isinstance(config, TiledConv) and config.tile == launch.TILE):
            return f"the kernel takes filters that are packed for {launch.TILE}"
        return None


NORM_CONV = Op(
    "norm and convolution",
    (NormConvKernels("wgmma", variants_in("norm_conv"), launch.run),),
    NormConvKernels("torch", (), reference.run),
    selftest.CASES,
)
