"""Attention with one wide head."""

from .op import ATTENTION

__all__ = ["ATTENTION"]
