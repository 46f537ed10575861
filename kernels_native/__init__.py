"""Halo's ops on ``[N, C, T, H, W]`` tensors. docs/ops.md describes them."""

from ._conv_ops import conv3d, fp16_conv3d
from ._norm_ops import group_norm_silu_pad3d, group_norm_stats3d, rms_norm_silu_pad3d

__all__ = [
    "conv3d",
    "fp16_conv3d",
    "group_norm_silu_pad3d",
    "group_norm_stats3d",
    "rms_norm_silu_pad3d",
]
