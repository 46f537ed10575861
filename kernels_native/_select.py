"""Picks the fastest back end that works on a device, and says why if it is not ours."""

from __future__ import annotations

import logging
import os
from functools import cache

import torch

from . import _loader, _selftest
from ._backend import NAMES, Backend
from ._launch import card
from ._variants import VARIANTS

_log = logging.getLogger(__name__)

_FAMILIES = {
    "wgmma": ("conv_wgmma", "conv_pack", "norm", "ends"),
    "mma": ("conv_mma", "conv_pack", "norm", "ends"),
    "cudnn": ("norm", "ends"),
}


def select(device: torch.device, dtype: torch.dtype) -> Backend:
    """``HALO_BACKEND`` names the fastest back end that may be taken."""
    ceiling = os.environ.get("HALO_BACKEND") or NAMES[0]
    if ceiling not in NAMES:
        raise ValueError(f"HALO_BACKEND is {ceiling!r}; use one of {', '.join(NAMES)}, or unset it")
    if device.type != "cuda":
        return Backend("torch", f"the kernels need an NVIDIA GPU, and the device is {device.type}")
    if dtype not in (torch.float16, torch.bfloat16):
        return Backend("torch", f"the kernels take fp16 and bf16, and the dtype is {dtype}")

    index = torch.cuda.current_device() if device.index is None else device.index
    reason = f"HALO_BACKEND is {ceiling}" if ceiling != NAMES[0] else ""
    for name in NAMES[NAMES.index(ceiling) : -1]:
        if name == "wgmma" and card(index).capability != 90:
            continue
        problem = _problem(name, index)
        if problem is None:
            return Backend(name, reason)
        reason = problem
    return Backend("torch", reason)


def _problem(backend: str, index: int) -> str | None:
    families = _FAMILIES[backend]
    for family in families:
        if reason := _loader.unavailable(family, index):
            return reason
    names = [name for name, variant in VARIANTS.items() if variant.family in families]
    try:
        _loader.prepare(names, index)
    except _loader.KernelUnavailable as error:
        return str(error)
    failures = _selftest.failures(index)
    for name in names:
        if name in failures:
            return f"{name} failed its self-test on this card ({failures[name]})"
    return None


@cache
def announce(message: str) -> None:
    """Logs a fallback, once."""
    _log.warning("Halo: %s.", message)
