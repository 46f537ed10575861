"""Halo's convolution, norm and quantized linear ops. docs/ops.md describes them."""

from ._conv_ops import conv3d, fp16_conv3d
from ._linear_ops import fp8_linear, int8_linear
from ._linear_weight_ops import dequantize_int8_convrot_weight
from ._norm_ops import group_norm_silu_pad3d, group_norm_stats3d, rms_norm_silu_pad3d

__all__ = [
    "conv3d",
    "dequantize_int8_convrot_weight",
    "fp8_linear",
    "fp16_conv3d",
    "group_norm_silu_pad3d",
    "group_norm_stats3d",
    "int8_linear",
    "rms_norm_silu_pad3d",
]
