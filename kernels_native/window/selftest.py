"""The self-test's cases for neighbourhood attention and the narrow feed-forward."""

from __future__ import annotations

from functools import partial

import torch

from ..selftest_case import BF16, FP16, FP32, Case, Trial, dtype_name
from . import launch, reference
from .spec import FeedForwardJob, NeighbourhoodJob


def _attend(window: tuple[int, int, int], dtype: torch.dtype, trial: Trial) -> None:
    # The last frames and first rows of a clip, so that windows slide at some borders only.
    qkv = trial.random(12, 12, 19, 3 * 128, dtype=dtype, deviation=1.5)
    queries, keys, values = qkv.chunk(3, dim=3)
    out = trial.output(3, 5, 19, 128, dtype=dtype)
    frames = queries[9:, 2:7].unbind(), keys.unbind(), values.unbind(), out.unbind()
    job = NeighbourhoodJob(*frames, window, (20, 30), (17, 2), (8, 0))
    (launch if trial.native else reference).attend(job)


def _feed_forward(dtype: torch.dtype, is_modulated: bool, trial: Trial) -> None:
    x = trial.output(150, 256, dtype=dtype)
    x.copy_(trial.random(150, 256, dtype=dtype))
    gate, up = trial.random(2, 160, 256, dtype=dtype, deviation=1 / 16)
    down = trial.random(256, 160, dtype=dtype, deviation=1 / 8)
    job = FeedForwardJob(x, trial.random(256, dtype=dtype, deviation=0.2, mean=1), gate, up, down)
    if is_modulated:
        scale, shift = trial.random(2, 256, dtype=FP32, deviation=0.3)
        job = job._replace(scale=scale, shift=shift)
    (launch if trial.native else reference).feed_forward(job)


CASES = [
    *(
        Case(
            (name,),
            f"{dtype_name(dtype)} in a window of {window}",
            partial(_attend, window, dtype),
            tolerance=0.04,  # the softmax's weights are rounded to 16 bits too
        )
        for most, name in launch.ATTENTION_KERNELS.items()
        for dtype, window in ((BF16, (most, most, most)), (FP16, (3, 5, most - 2)))
    ),
    *(
        Case(
            (launch.FEED_FORWARD_KERNEL,),
            f"{dtype_name(dtype)} {'with' if is_modulated else 'without'} modulation",
            partial(_feed_forward, dtype, is_modulated),
            tolerance=0.04,  # so are the normalised and the hidden values
        )
        for dtype, is_modulated in ((BF16, True), (FP16, False))
    ),
]
