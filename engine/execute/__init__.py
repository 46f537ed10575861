"""Runs a plan on a device."""

from .batches import group_size, run_in_groups
from .pinned import Pinning
from .runner import Destination, into, run
from .weights import Weights

__all__ = [
    "Destination",
    "Pinning",
    "Weights",
    "group_size",
    "into",
    "run",
    "run_in_groups",
]
