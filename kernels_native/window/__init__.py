"""The ops of a windowed transformer: neighbourhood attention, and a narrow feed-forward."""

from . import launch, reference
from .op import WINDOW
from .ops import attend, attends, feed_forward, fuses
from .spec import HEAD_CHANNELS, FeedForwardJob, NeighbourhoodJob, reach

__all__ = [
    "HEAD_CHANNELS",
    "WINDOW",
    "FeedForwardJob",
    "NeighbourhoodJob",
    "attend",
    "attends",
    "feed_forward",
    "fuses",
    "launch",
    "reach",
    "reference",
]
