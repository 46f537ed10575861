"""Attention with one wide head, and with many narrow ones: exact, with fp16 sums, and in 8 bits."""

from .fp16 import (
    FP16_ATTENTION,
    AttentionError,
    Fp16AttentionKernels,
    Fp16Problem,
    Fp16Sums,
    attention_errors,
    fp16_scratch_bytes,
)
from .heads import HEAD_ATTENTION
from .int8 import INT8_ATTENTION, Int8Problem, int8_scratch_bytes
from .op import ATTENTION

__all__ = [
    "ATTENTION",
    "FP16_ATTENTION",
    "HEAD_ATTENTION",
    "INT8_ATTENTION",
    "AttentionError",
    "Fp16AttentionKernels",
    "Fp16Problem",
    "Fp16Sums",
    "Int8Problem",
    "attention_errors",
    "fp16_scratch_bytes",
    "int8_scratch_bytes",
]
