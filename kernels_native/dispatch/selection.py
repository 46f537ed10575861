"""Gives each device its back end."""

from __future__ import annotations

import torch

from .. import settings
from ..runtime import background, index_of, loader
from .backend import Backend, Probe
from .registry import OPS

_backends: dict[tuple[object, ...], Backend] = {}


def select(device: torch.device, dtype: torch.dtype = torch.float16) -> Backend:
    """The back end for frames of this dtype. Nothing is compiled until it is asked about an op."""
    key = (device.type, index_of(device), dtype, settings.selection())
    return _backends.get(key) or _backends.setdefault(key, _open(device, dtype))


def _open(device: torch.device, dtype: torch.dtype) -> Backend:
    ceiling = settings.backend() or settings.BACKENDS[0]
    if device.type != "cuda":
        return Backend("torch", f"the kernels need an NVIDIA GPU, and the device is {device.type}")
    if dtype not in (torch.float16, torch.bfloat16):
        return Backend("torch", f"the kernels take fp16 and bf16, and the dtype is {dtype}")
    reason = f"HALO_BACKEND is {ceiling}" if ceiling != settings.BACKENDS[0] else ""
    if ceiling == "torch":
        return Backend(ceiling, reason)
    try:
        return Backend(ceiling, reason, Probe(index_of(device)))
    except loader.KernelUnavailable as error:
        return Backend("torch", str(error))


def compile_ahead(device: torch.device) -> None:
    """Starts compiling the kernels that this device would get, and returns."""
    backend = select(device)
    if backend.probe:
        names = {name for op in OPS for name in backend.first_choice(op).variants}
        background.compile_ahead(names, backend.probe.index)


def slower_than_stock(is_native: bool) -> bool:
    """Whether to leave the work to ComfyUI. Our torch reference is slower than its code, even in
    tiles, so it runs only when ``HALO_BACKEND=torch`` asks for it."""
    return not is_native and settings.backend() != "torch"
