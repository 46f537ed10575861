"""Runs a plan on a device."""

from .batches import group_size, run_in_groups
from .feed import Feed, OpenFrames, read_ahead
from .pinned import PinnedMemory, Pinning, whole_pages
from .runner import Destination, into, run, staged
from .staging import Sink, Source
from .weights import Weights

__all__ = [
    "Destination",
    "Feed",
    "OpenFrames",
    "PinnedMemory",
    "Pinning",
    "Sink",
    "Source",
    "Weights",
    "group_size",
    "into",
    "read_ahead",
    "run",
    "run_in_groups",
    "staged",
    "whole_pages",
]
