"""Multi-head attention in 8 bits. Tensors here are ``[batch, tokens, heads, width]``."""

from .op import INT8_ATTENTION
from .spec import Int8Problem, int8_scratch_bytes

__all__ = ["INT8_ATTENTION", "Int8Problem", "int8_scratch_bytes"]
