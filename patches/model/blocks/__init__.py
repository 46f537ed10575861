"""Whole transformer blocks on the token ops. A model is a reader, which lists a block's steps."""

from .forward import FusedForward, Shared
from .readers import reader_of

__all__ = ["FusedForward", "Shared", "reader_of"]
