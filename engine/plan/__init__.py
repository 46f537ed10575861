"""From a program and a size to steps and offsets in one arena. Pure: no tensors, no GPU."""

from .allocate import Moves, Placement
from .cost_model import cost
from .handover import Handover
from .overhead import DEVICE_SLOTS, HOST_SLOTS, Staging
from .plan import Plan, Problem
from .search import BudgetTooSmall, fit
from .space import Space

__all__ = [
    "DEVICE_SLOTS",
    "HOST_SLOTS",
    "BudgetTooSmall",
    "Handover",
    "Moves",
    "Placement",
    "Plan",
    "Problem",
    "Space",
    "Staging",
    "cost",
    "fit",
]
