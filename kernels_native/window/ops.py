"""Runs each op on a back end, given by its name."""

from __future__ import annotations

import torch

from . import reference
from .spec import FeedForwardJob, NeighbourhoodJob


def attends(backend: str, dtype: torch.dtype, window: tuple[int, int, int]) -> bool:
    """Whether this attention is our kernel, which takes no memory, rather than torch's."""
    return False


def fuses(backend: str, dtype: torch.dtype, width: int, hidden: int) -> bool:
    """Whether this feed-forward is our kernel, which takes no memory, rather than torch's."""
    return False


def attend(backend: str, job: NeighbourhoodJob) -> None:
    job.check()
    reference.attend(job)


def feed_forward(backend: str, job: FeedForwardJob) -> None:
    reference.feed_forward(job)
