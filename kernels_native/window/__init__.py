"""The ops of a windowed transformer: neighbourhood attention, and a narrow feed-forward."""

from . import reference
from .ops import attend, attends, feed_forward, fuses
from .spec import HEAD_CHANNELS, FeedForwardJob, NeighbourhoodJob, reach

__all__ = [
    "HEAD_CHANNELS",
    "FeedForwardJob",
    "NeighbourhoodJob",
    "attend",
    "attends",
    "feed_forward",
    "fuses",
    "reach",
    "reference",
]
