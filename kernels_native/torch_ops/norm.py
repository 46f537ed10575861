"""``group_norm_silu_pad3d``, ``rms_norm_silu_pad3d`` and ``group_norm_stats3d``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ..dispatch import select
from ..log import warn_once
from ..norm import NORM, Border, NormJob, NormKernels, NormProblem, NormShape
from ..util import on_device
from .checks import (
    broadcast,
    check_device,
    check_dtype,
    check_out,
    check_tensor,
    empty_channels_last,
    frames_of,
)
from .registration import register
from .staging import staged_input, staged_output

# Keeps an all-zero pixel at zero when eps is.
_RMS_FLOOR = 1e-12


def group_norm_silu_pad3d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    num_groups: int = 32,
    eps: float = 1e-6,
    pad: Sequence[int] = (0, 0, 0, 0, 0),
    silu: bool = True,
    zero_pad: bool = False,
    out: Tensor | None = None,
    stats: Tensor | None = None,
    *,
    replicate_pad: bool = False,
) -> Tensor:
    """GroupNorm over each frame of ``[N, C, T, H, W]``, then SiLU, then padding, in one pass.

    ``pad`` is (left, right, top, bottom, front). The border reflects, unless ``zero_pad`` or
    ``replicate_pad``; front frames are zeros. With no ``weight`` the norm is left out. ``stats``,
    from ``group_norm_stats3d``, lets ``x`` be a row strip of the frames they describe.
    """
    border = _border(zero_pad, replicate_pad)
    arguments = (x, weight, bias, num_groups, eps, list(pad), silu, border, stats)
    if out is None:
        return cast(Tensor, torch.ops.halo.group_norm_silu_pad3d(*arguments))
    torch.ops.halo.group_norm_silu_pad3d_out(*arguments, out)
    return out


def rms_norm_silu_pad3d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    pad: Sequence[int] = (0, 0, 0, 0, 0),
    silu: bool = True,
    zero_pad: bool = False,
    out: Tensor | None = None,
    *,
    replicate_pad: bool = False,
) -> Tensor:
    """As ``group_norm_silu_pad3d``, with ``x / sqrt(mean(x^2) + eps)`` over each pixel."""
    arguments = (x, weight, bias, eps, list(pad), silu, _border(zero_pad, replicate_pad))
    if out is None:
        return cast(Tensor, torch.ops.halo.rms_norm_silu_pad3d(*arguments))
    torch.ops.halo.rms_norm_silu_pad3d_out(*arguments, out)
    return out


def group_norm_stats3d(
    x: Tensor, num_groups: int = 32, eps: float = 1e-6, out: Tensor | None = None
) -> Tensor:
    """Each frame's mean and 1 / deviation for each group: fp32 ``[N * T, num_groups, 2]``."""
    if out is None:
        return cast(Tensor, torch.ops.halo.group_norm_stats3d(x, num_groups, eps))
    torch.ops.halo.group_norm_stats3d_out(x, num_groups, eps, out)
    return out


def _border(zero_pad: bool, replicate_pad: bool) -> Border:
    if zero_pad and replicate_pad:
        raise ValueError("zero_pad and replicate_pad cannot both be set")
    return "zero" if zero_pad else "replicate" if replicate_pad else "reflect"


def _padded_shape(x: Tensor, pad: Sequence[int], border: str) -> list[int]:
    check_tensor("x", x, "NCTHW")
    if len(pad) != 5 or min(pad) < 0:
        raise ValueError(f"pad must be (left, right, top, bottom, front), none negative, not {pad}")
    batch, channels, frames, height, width = x.shape
    left, right, top, bottom, front = pad
    if border != "zero" and any(pad[:4]):
        too_wide = border == "reflect" and (max(left, right) >= width or max(top, bottom) >= height)
        if too_wide or 0 in (height, width):
            raise ValueError(f"pad {pad} is too wide to {border} a frame of {height}x{width}")
    return [batch, channels, front + frames, top + height + bottom, left + width + right]


def _stats_shape(x: Tensor, groups: int) -> tuple[int, int, int]:
    check_tensor("x", x, "NCTHW")
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"num_groups is {groups}, which does not divide {x.shape[1]} channels")
    return x.shape[0] * x.shape[2], groups, 2


def _checked_stats(stats: Tensor, x: Tensor, groups: int) -> Tensor:
    """A contiguous fp32 copy."""
    shape = _stats_shape(x, groups)
    if stats.shape != shape:
        raise ValueError(f"stats must have shape {list(shape)}, not {list(stats.shape)}")
    check_device("stats", stats, x.device)
    return stats.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _checked_affine(name: str, values: Tensor, x: Tensor) -> Tensor:
    """A contiguous fp32 copy of a weight or bias: ``[1, C]``, or a row for each frame."""
    check_dtype(name, values.dtype)
    if values.dim():  # torch lets a scalar stay on the CPU
        check_device(name, values, x.device)
    frames, channels = x.shape[0] * x.shape[2], x.shape[1]
    if broadcast(values.shape, (frames, channels)) != (frames, channels):
        if values.numel() != channels:
            raise ValueError(f"{name} must have shape [{channels}], not {list(values.shape)}")
        values = values.flatten()
    rows = values.shape[:-1].numel()
    return x.new_empty((rows, channels), dtype=torch.float32).copy_(values)


def _kernels_for(x: Tensor, out: Tensor) -> NormKernels:
    problem = NormProblem(x.shape[1], max(x.shape[3], out.shape[3]), out.dtype == torch.float32)
    selected = select(x.device, x.dtype).select(NORM, problem)
    if not selected.kernels.is_native and x.is_cuda:
        warn_once(f"a norm runs on torch, because {selected.reason}")
    return selected.kernels


def _run_stats(x: Tensor, num_groups: int, eps: float, out: Tensor) -> None:
    check_out(out, _stats_shape(x, num_groups), x.device)
    if out.dtype != torch.float32:
        raise TypeError(f"out must be float32, not {out.dtype}")
    if not out.is_contiguous() or out.data_ptr() % 8:
        raise ValueError("out must be contiguous, and aligned to 8 bytes")
    if not x.numel():
        out.fill_(torch.nan)
        return
    with on_device(x.device):
        kernels = _kernels_for(x, x)
        x = staged_input("a norm", "x", x) if kernels.is_native else x
        kernels.measure(NormShape("group", groups=num_groups, eps=eps), frames_of(x), out.unbind())


def _run(
    shape: NormShape,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    pad: Sequence[int],
    border: Border,
    stats: Tensor | None,
    out: Tensor,
) -> None:
    check_out(out, _padded_shape(x, pad, border), x.device)
    check_dtype("out", out.dtype)
    if weight is None:
        shape, bias, stats = NormShape("none", shape.silu), None, None
    # These are copies, so out may overlap the originals.
    gain = None if weight is None else _checked_affine("weight", weight, x)
    shift = None if bias is None else _checked_affine("bias", bias, x)
    stats = None if stats is None else _checked_stats(stats, x, shape.groups)
    if shape.kind == "group":
        _stats_shape(x, shape.groups)
    if not x.numel():
        out.zero_()
        return

    left, _, top, _, front = pad
    with on_device(x.device):
        kernels = _kernels_for(x, out)
        x = staged_input("a norm", "x", x) if kernels.is_native else x
        if shape.kind == "group" and stats is None:
            stats = group_norm_stats3d(x, shape.groups, shape.eps)
        moments = () if stats is None else stats.unbind()
        with staged_output("a norm", out, {"x": x}, "x", kernels.is_native) as result:
            result[:, :, :front].zero_()
            inputs, outputs = frames_of(x), frames_of(result[:, :, front:])
            # A job has one gain and one shift.
            is_shared = all(rows is None or len(rows) == 1 for rows in (gain, shift))
            step = len(inputs) if is_shared else 1
            for first in range(0, len(inputs), step):
                frames = slice(first, first + step)
                job = NormJob(
                    shape,
                    inputs[frames],
                    outputs[frames],
                    gain=None if gain is None else gain[first % len(gain)],
                    shift=None if shift is None else shift[first % len(shift)],
                    stats=moments[frames],
                    padding=(top, left),
                    border=border,
                )
                kernels.normalise(job)


def _run_group(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    pad: Sequence[int],
    silu: bool,
    border: Border,
    stats: Tensor | None,
    out: Tensor,
) -> None:
    _run(NormShape("group", silu, num_groups, eps), x, weight, bias, pad, border, stats, out)


def _run_rms(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pad: Sequence[int],
    silu: bool,
    border: Border,
    out: Tensor,
) -> None:
    _run(NormShape("rms", silu, eps=eps, floor=_RMS_FLOOR), x, weight, bias, pad, border, None, out)


def _allocate(x: Tensor, pad: Sequence[int], border: str, **_: object) -> Tensor:
    return empty_channels_last(x, _padded_shape(x, pad, border), x.dtype)


register(
    "group_norm_silu_pad3d",
    "Tensor x, Tensor? weight, Tensor? bias, int num_groups, float eps, int[] pad, bool silu, "
    "str border, Tensor? stats",
    _allocate,
    _run_group,
)
register(
    "rms_norm_silu_pad3d",
    "Tensor x, Tensor? weight, Tensor? bias, float eps, int[] pad, bool silu, str border",
    _allocate,
    _run_rms,
)
register(
    "group_norm_stats3d",
    "Tensor x, int num_groups, float eps",
    lambda x, num_groups, eps: x.new_empty(_stats_shape(x, num_groups), dtype=torch.float32),
    _run_stats,
)
