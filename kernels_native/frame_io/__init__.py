"""Moves frames into a network, out of it, and between its bands."""

from . import launch, reference, selftest
from .spec import EmitJob, IngestJob, ValueMap

__all__ = [
    "EmitJob",
    "IngestJob",
    "ValueMap",
    "launch",
    "reference",
    "selftest",
]
