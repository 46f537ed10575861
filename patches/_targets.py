"""Chooses the back end and numerics for a call."""

from __future__ import annotations

import os
from dataclasses import replace

import torch

from ..engine.program import Conv, Program
from ..engine.target import Target
from ..kernels_native import _speed
from ..kernels_native._backend import TENSOR_CORE
from ..kernels_native._select import select


def slower_than_stock(device: torch.device, dtype: torch.dtype, budget: int) -> str | None:
    """Why the host's own code is the better choice, if it is.

    Without kernels the engine is slower than stock, so it runs only to keep a budget, or when
    ``HALO_BACKEND=torch`` asks for it.
    """
    if device.type not in ("cuda", "cpu"):
        return f"the kernels need an NVIDIA GPU, and the device is {device.type}"
    backend = select(device, dtype)
    if backend.is_native or budget or os.environ.get("HALO_BACKEND") == "torch":
        return None
    return backend.reason


def choose(
    program: Program, device: torch.device, dtype: torch.dtype, precision: str
) -> tuple[Target, list[str]]:
    """The target, and what falls short of what was asked for, each with its reason."""
    backend = select(device, dtype)
    notes = (
        [f"the {backend.name} back end runs, because {backend.reason}"] if backend.reason else []
    )
    target = Target(backend, dtype, dtype)
    if backend.name in TENSOR_CORE:
        target = replace(target, narrow=torch.float16, winograd=4)

    if precision == "fp16_accumulate":
        if backend.name == "mma" and _speed.half_accumulate_pays(device):
            target = replace(target, half_accumulate=True)
        else:
            notes.append("full precision is used, because fp16 accumulation is no faster here")

    if backend.name in TENSOR_CORE:
        convs = [s for index in program.live if isinstance(s := program.stages[index], Conv)]
        # The rest are thin or small, and not worth the seconds that timing them would take.
        shapes = {
            target.filter_shape(program, conv)
            for conv in convs
            if conv.norm and conv.kernel[2] == 3
        }
        slower = frozenset(shape for shape in shapes if _speed.cudnn_is_faster(shape, device))
        if slower:
            widths = ", ".join(map(str, sorted({shape.out_channels for shape in slower})))
            notes.append(
                f"cuDNN runs layers of width {widths}, because it timed faster on this card"
            )
            target = replace(target, left_to_cudnn=slower)
    return target, notes


def safest(target: Target) -> Target:
    """The same back end with the host's own ranges: no narrowed operands, and no transforms."""
    return Target(target.backend, target.dtype, target.dtype)
