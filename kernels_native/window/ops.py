"""Runs each op on a back end, given by its name."""

from __future__ import annotations

import torch

from . import launch, reference
from .spec import FeedForwardJob, NeighbourhoodJob


def _is_native(backend: str, dtype: torch.dtype) -> bool:
    return backend in ("wgmma", "mma") and dtype in (torch.float16, torch.bfloat16)


def attends(backend: str, dtype: torch.dtype, window: tuple[int, int, int]) -> bool:
    """Whether this attention is our kernel, which takes no memory, rather than torch's."""
    return _is_native(backend, dtype) and launch.attention_kernel(window) is not None


def fuses(backend: str, dtype: torch.dtype, width: int, hidden: int) -> bool:
    """Whether this feed-forward is our kernel, which takes no memory, rather than torch's."""
    return _is_native(backend, dtype) and launch.has_feed_forward(width, hidden)


def attend(backend: str, job: NeighbourhoodJob) -> None:
    job.check()
    (launch if attends(backend, job.queries[0].dtype, job.window) else reference).attend(job)


def feed_forward(backend: str, job: FeedForwardJob) -> None:
    job.check()
    if len(job.x):
        ours = fuses(backend, job.x.dtype, *job.down.shape)
        (launch if ours else reference).feed_forward(job)
