"""Picks the fastest back end that works on a device, and says why if it is not ours."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .. import settings
from ..catalog import VARIANTS
from ..runtime import loader, usable_card
from . import selftest
from .backend import NAMES, Backend

_FAMILIES = {
    "wgmma": ("conv_wgmma", "attention", "conv_pack", "norm", "frame_io"),
    "mma": ("conv_mma", "conv_pack", "norm", "frame_io"),
    "cudnn": ("norm", "frame_io"),
}


def select(device: torch.device, dtype: torch.dtype) -> Backend:
    """The back end for convolutions and norms."""
    if device.type == "cuda" and dtype not in (torch.float16, torch.bfloat16):
        return Backend("torch", f"the kernels take fp16 and bf16, and the dtype is {dtype}")
    return Backend(*fastest(device, _FAMILIES))


def fastest(device: torch.device, families: Mapping[str, tuple[str, ...]]) -> tuple[str, str]:
    """The fastest back end whose kernel families work, compiled and ready, or else "torch"; and why
    no faster one. ``HALO_BACKEND`` names the fastest that may be taken."""
    ceiling = settings.backend() or NAMES[0]
    if device.type != "cuda":
        return "torch", f"the kernels need an NVIDIA GPU, and the device is {device.type}"

    reason = f"HALO_BACKEND is {ceiling}" if ceiling != NAMES[0] else ""
    allowed = [name for name in NAMES[NAMES.index(ceiling) :] if name in families]
    if not allowed:
        return "torch", reason
    index = loader.index_of(device)
    try:
        capability = usable_card(index).capability
    except loader.KernelUnavailable as error:
        return "torch", str(error)
    for name in allowed:
        if name == "wgmma" and capability != 90:
            continue
        problem = _problem(families[name], index)
        if problem is None:
            return name, reason
        reason = problem
    return "torch", reason


def _problem(families: tuple[str, ...], index: int) -> str | None:
    for family in families:
        if reason := loader.unavailable(family, index):
            return reason
    names = tuple(name for name, variant in VARIANTS.items() if variant.family in families)
    try:
        loader.prepare(names, index)
    except loader.KernelUnavailable as error:
        return str(error)
    for name, failure in selftest.failures(index, names).items():
        return f"{name} failed its self-test on this card ({failure})"
    return None
