"""Group and RMS norms, their statistics, and modulation."""

from . import launch, reference, selftest
from .launch import MAX_CHANNELS, MAX_ROWS
from .spec import Border, NormJob, NormShape

__all__ = [
    "MAX_CHANNELS",
    "MAX_ROWS",
    "Border",
    "NormJob",
    "NormShape",
    "launch",
    "reference",
    "selftest",
]
