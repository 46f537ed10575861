"""Attention with one wide head."""

from . import launch, reference, selftest

__all__ = [
    "launch",
    "reference",
    "selftest",
]
