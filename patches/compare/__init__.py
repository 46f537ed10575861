"""Measures Halo beside stock ComfyUI."""

from .measure import compare

__all__ = [
    "compare",
]
