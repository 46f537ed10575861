"""Captures a module's calls as graphs, and runs their plans in place of its Python."""

from .captures import Captures
from .replay import FallBack, Replayer, StartAgain
from .structure import Classes, Settings, StandIn, Structure, has_own, is_linear

__all__ = [
    "Captures",
    "Classes",
    "FallBack",
    "Replayer",
    "Settings",
    "StandIn",
    "StartAgain",
    "Structure",
    "has_own",
    "is_linear",
]
