"""The self-test's cases for the convolution that makes its own input."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..catalog import norm_conv as abi
from ..conv import ConvJob, Filter, FilterShape, FilterValues, TiledConv, TorchConv
from ..norm import NormJob, NormShape
from ..selftest_case import BF16, FP16, FP32, Case, Trial
from . import launch, reference
from .spec import NormConvJob, progress_words

_NORM = NormShape("rms", silu=True, eps=0.1, floor=1.1)


def _run(size: tuple[int, int, int], out_channels: int, gaps: bool, trial: Trial) -> None:
    """With ``gaps`` the first frame is zeros, and the last is not wanted. There is a shift."""
    channels = size[2]
    shape = FilterShape(channels, out_channels, (3, 3, 3), FP16, winograd_m=4)
    config = TiledConv(shape, launch.TILE) if trial.native else TorchConv(shape)
    packed = Filter(config, trial.poisoned(config.packed_bytes // 2).view(torch.uint8))
    weight = trial.random(out_channels, channels, 3, 3, 3, deviation=(27 * channels) ** -0.5)
    config.pack(FilterValues(weight, trial.random(out_channels)), packed.data)
    inputs: list[Tensor | None] = [*trial.random(6, *size, dtype=BF16, mean=0.3)]
    passes: list[Tensor | None] = [*trial.output(6, *size, dense=True)]
    outputs: list[Tensor | None] = [*trial.output(4, *size[:2], out_channels, dtype=BF16)]
    residuals = [*trial.random(4, *size[:2], out_channels, dtype=BF16)]
    if gaps:
        inputs[0] = inputs[-1] = passes[-1] = outputs[-1] = None
    gain = trial.random(channels, dtype=FP32, deviation=0.3, mean=1)
    shift = trial.random(channels, dtype=FP32) if gaps else None
    words = progress_words(2 * size[0] * size[1] * channels)
    job = NormConvJob(
        NormJob(_NORM, inputs, passes, gain, shift, winograd_m=4),
        ConvJob(packed, passes, outputs, (1, 1), residuals),
        trial.poisoned(words, dtype=FP32).view(torch.int32),
    )
    (launch if trial.native else reference).run(job)


# Narrow frames, so that there are more tiles than blocks and the first launch leaves rows undone.
CASES = [
    Case((abi.MAIN, abi.LEAD, "halo_conv_pack"), label, partial(_run, size, width, gaps))
    for label, size, width, gaps in (
        ("96 channels", (2403, 5, 96), 88, False),
        ("192 channels, with gaps", (1201, 5, 192), 184, True),
        ("384 channels", (601, 3, 384), 280, False),
    )
]
