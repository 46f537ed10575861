"""Chooses where each op runs: back ends, their self-test, and timings on the user's card."""

from . import autotune, backend
from .autotune import half_accumulate_pays
from .backend import TENSOR_CORE, Backend
from .linear_backend import LinearBackend, empty_quantized, select_linear
from .selection import select

__all__ = [
    "TENSOR_CORE",
    "Backend",
    "LinearBackend",
    "autotune",
    "backend",
    "empty_quantized",
    "half_accumulate_pays",
    "select",
    "select_linear",
]
