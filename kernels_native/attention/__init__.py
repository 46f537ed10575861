"""Attention with one wide head, and with many narrow ones."""

from .heads import HEAD_ATTENTION
from .op import ATTENTION

__all__ = ["ATTENTION", "HEAD_ATTENTION"]
