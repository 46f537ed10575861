"""The ops of a windowed transformer: neighbourhood attention, and a narrow feed-forward."""

from . import launch, reference, selftest
from .ops import FAMILIES, attend, attends, feed_forward, fuses
from .spec import HEAD_CHANNELS, FeedForwardJob, NeighbourhoodJob, reach

__all__ = [
    "FAMILIES",
    "HEAD_CHANNELS",
    "FeedForwardJob",
    "NeighbourhoodJob",
    "attend",
    "attends",
    "feed_forward",
    "fuses",
    "launch",
    "reach",
    "reference",
    "selftest",
]
