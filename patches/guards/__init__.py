"""Halo stands in only for code that it has seen to be ComfyUI's, and that is still in place."""

from .bindings import Bindings
from .provenance import foreign_in_class, is_stock_class, is_stock_function, pack_of
from .witness import Witness

__all__ = [
    "Bindings",
    "Witness",
    "foreign_in_class",
    "is_stock_class",
    "is_stock_function",
    "pack_of",
]
