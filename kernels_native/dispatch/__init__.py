"""Chooses where each op runs: back ends, their self-test, and timings on the user's card."""

from . import autotune
from .autotune import fp16_accumulate_pays
from .backend import Backend, Selected
from .rates import Rates, measured_rates
from .selection import select, slower_than_stock
from .stopwatch import best_seconds
from .tuner import Timings, choose, measure, ranked
from .warm_up import end_warm_up, warm_up

__all__ = [
    "Backend",
    "Rates",
    "Selected",
    "Timings",
    "autotune",
    "best_seconds",
    "choose",
    "end_warm_up",
    "fp16_accumulate_pays",
    "measure",
    "measured_rates",
    "ranked",
    "select",
    "slower_than_stock",
    "warm_up",
]
