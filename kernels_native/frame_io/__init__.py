"""Moves frames into a network, out of it, and between its bands."""

from .op import FRAME_IO
from .spec import EmitJob, IngestJob, ValueMap

__all__ = [
    "FRAME_IO",
    "EmitJob",
    "IngestJob",
    "ValueMap",
]
