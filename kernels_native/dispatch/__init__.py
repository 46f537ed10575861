"""Chooses where each op runs: back ends, their self-test, and timings on the user's card."""

from . import autotune
from .autotune import fp16_accumulate_pays
from .backend import Backend, Selected
from .rates import Rates, measured_rates
from .selection import select, slower_than_stock
from .stopwatch import best_seconds
from .warm_up import end_warm_up, warm_up

__all__ = [
    "Backend",
    "Rates",
    "Selected",
    "autotune",
    "best_seconds",
    "end_warm_up",
    "fp16_accumulate_pays",
    "measured_rates",
    "select",
    "slower_than_stock",
    "warm_up",
]
