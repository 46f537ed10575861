"""Chooses where each op runs: back ends, their self-test, and timings on the user's card."""

from . import autotune
from .autotune import fp16_accumulate_pays
from .backend import Backend, Selected
from .selection import compile_ahead, select, slower_than_stock

__all__ = [
    "Backend",
    "Selected",
    "autotune",
    "compile_ahead",
    "fp16_accumulate_pays",
    "select",
    "slower_than_stock",
]
