"""Attention with one wide head, with many narrow ones, and in 8 bits."""

from .heads import HEAD_ATTENTION
from .int8 import INT8_ATTENTION, Int8Problem, int8_scratch_bytes
from .op import ATTENTION

__all__ = ["ATTENTION", "HEAD_ATTENTION", "INT8_ATTENTION", "Int8Problem", "int8_scratch_bytes"]
