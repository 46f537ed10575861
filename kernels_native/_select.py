"""Picks the fastest back end that works on a device, and says why if it is not ours."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from functools import cache

import torch

from . import _loader, _selftest
from ._backend import NAMES, Backend
from ._launch import card
from ._variants import VARIANTS

_log = logging.getLogger(__name__)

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
    ceiling = os.environ.get("HALO_BACKEND") or NAMES[0]
    if ceiling not in NAMES:
        raise ValueError(f"HALO_BACKEND is {ceiling!r}; use one of {', '.join(NAMES)}, or unset it")
    if device.type != "cuda":
        return "torch", f"the kernels need an NVIDIA GPU, and the device is {device.type}"

    index = torch.cuda.current_device() if device.index is None else device.index
    reason = f"HALO_BACKEND is {ceiling}" if ceiling != NAMES[0] else ""
    for name in NAMES[NAMES.index(ceiling) :]:
        if name not in families or (name == "wgmma" and card(index).capability != 90):
            continue
        problem = _problem(families[name], index)
        if problem is None:
            return name, reason
        reason = problem
    return "torch", reason


def _problem(families: tuple[str, ...], index: int) -> str | None:
    for family in families:
        if reason := _loader.unavailable(family, index):
            return reason
    names = tuple(name for name, variant in VARIANTS.items() if variant.family in families)
    try:
        _loader.prepare(names, index)
    except _loader.KernelUnavailable as error:
        return str(error)
    for name, failure in _selftest.failures(index, names).items():
        return f"{name} failed its self-test on this card ({failure})"
    return None


@cache
def announce(message: str) -> None:
    """Logs a fallback, once."""
    _log.warning("Halo: %s.", message)
