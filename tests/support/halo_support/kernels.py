"""Asks dispatch what the product would."""

from types import SimpleNamespace

from comfy_halo.kernels_native.dispatch import select
from comfy_halo.kernels_native.linear import FP8_LINEAR, INT8_LINEAR


def linears_on(device, is_fp8):
    """The back end of quantized linear layers, and why no faster one."""
    found = select(device).select(FP8_LINEAR if is_fp8 else INT8_LINEAR)
    return SimpleNamespace(name=found.kernels.tier, reason=found.reason)
