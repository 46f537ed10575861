"""Halo's convolution, norm and quantized linear ops. docs/ops.md describes them."""

from .torch_ops import (
    conv3d,
    dequantize_int8_convrot_weight,
    fp8_linear,
    fp16_conv3d,
    group_norm_silu_pad3d,
    group_norm_stats3d,
    int8_linear,
    rms_norm_silu_pad3d,
)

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
