"""Decodes weights in the formats that no GEMM reads into a GEMM's operand."""

from .op import DEQUANTIZE_WEIGHT, DequantizeKernels
from .spec import DequantizeProblem, PackedWeight

__all__ = ["DEQUANTIZE_WEIGHT", "DequantizeKernels", "DequantizeProblem", "PackedWeight"]
