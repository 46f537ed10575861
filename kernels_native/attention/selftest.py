"""The self-test's cases for attention with one wide head."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from ..catalog import ATTENTION_KERNELS, wide_attention
from ..selftest_case import BF16, FP16, Case, Trial, dtype_name
from . import launch, reference


def _attend(
    kernel: Callable[..., None], channels: int, dtype: torch.dtype, long_context: bool, trial: Trial
) -> None:
    # The kernel stores its sums after every 8192 keys.
    size = (1, 130, 64) if long_context else (2, 13, 21)
    contexts = trial.random(*size, 3 * channels, dtype=dtype, deviation=1.5)
    if not trial.native:
        contexts = contexts.float()  # 16-bit products are slow on a CPU
    frames = contexts[:, :1] if long_context else contexts
    out = trial.output(*frames.shape[:3], channels, dtype=dtype, dense=True)
    attend = kernel if trial.native else reference.attend
    attend(frames.unbind(), contexts.unbind(), out.unbind())


_KERNELS = [
    *((launch.attend_wgmma, *each) for each in ATTENTION_KERNELS.items()),
    *((launch.attend_mma, tile.channels, tile.name) for tile in wide_attention.TILES.values()),
]
CASES = [
    Case(
        (name,),
        f"{dtype_name(dtype)} over {'a long context' if long_context else 'its own frame'}",
        partial(_attend, kernel, channels, dtype, long_context),
        tolerance=0.04,  # the softmax's weights are rounded to 16 bits too
    )
    for kernel, channels, name in _KERNELS
    for dtype, long_context in ((FP16, False), (BF16, False), (FP16, True))
]
