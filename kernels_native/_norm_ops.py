"""``group_norm_silu_pad3d``, ``rms_norm_silu_pad3d`` and ``group_norm_stats3d``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ._backend import Backend
from ._frames import Border, NormJob, NormShape
from ._norm_launch import MAX_CHANNELS, MAX_ROWS
from ._register import register
from ._select import announce, select
from ._views import (
    check_channels_last,
    check_out,
    check_tensor,
    empty_channels_last,
    frames_of,
    is_vectorised,
    on_device,
)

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


def _check_x(x: Tensor) -> None:
    check_tensor("x", x, "NCTHW")
    if 0 in (x.shape[1], *x.shape[3:]):
        raise ValueError(f"x has empty frames: its shape is {list(x.shape)}")


def _padded_shape(x: Tensor, pad: Sequence[int], border: str) -> list[int]:
    _check_x(x)
    if len(pad) != 5 or min(pad) < 0:
        raise ValueError(f"pad must be (left, right, top, bottom, front), none negative, not {pad}")
    batch, channels, frames, height, width = x.shape
    left, right, top, bottom, front = pad
    if border == "reflect" and (max(left, right) >= width or max(top, bottom) >= height):
        raise ValueError(f"pad {pad} is too wide to reflect a frame of {height}x{width}")
    return [batch, channels, front + frames, top + height + bottom, left + width + right]


def _stats_shape(x: Tensor, groups: int) -> tuple[int, int, int]:
    _check_x(x)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"num_groups is {groups}, which does not divide {x.shape[1]} channels")
    return x.shape[0] * x.shape[2], groups, 2


def _check_stats(name: str, stats: Tensor, x: Tensor, groups: int) -> None:
    check_tensor(name, stats, _stats_shape(x, groups), x.device)
    if stats.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, not {stats.dtype}")


def _backend_for(*views: Tensor) -> Backend:
    x = views[0]
    backend = select(x.device, x.dtype)
    if backend.is_native and not all(
        is_vectorised(view) and view.shape[1] <= MAX_CHANNELS and view.shape[3] <= MAX_ROWS
        for view in views
    ):
        limits = f"up to {MAX_CHANNELS} channels in aligned runs of 8"
        backend = Backend("torch", f"the kernels take 16-bit NDHWC views of {limits}")
    if not backend.is_native and x.is_cuda:
        announce(f"a norm runs on torch, because {backend.reason}")
    return backend


def _run_stats(x: Tensor, num_groups: int, eps: float, out: Tensor) -> None:
    _check_stats("out", out, x, num_groups)
    if not out.is_contiguous() or out.data_ptr() % 8:
        raise ValueError("out must be contiguous, and aligned to 8 bytes")
    if out.numel():
        shape = NormShape("group", groups=num_groups, eps=eps)
        with on_device(x.device):
            _backend_for(x).measure(shape, frames_of(x), out.unbind())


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
    inputs = {"x": x, "weight": weight, "bias": bias, "stats": stats}
    check_out(out, _padded_shape(x, pad, border), inputs, in_place="x")
    check_channels_last("out", out)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_tensor(name, vector, x.shape[1:2], x.device)
    if weight is None:
        shape, bias, stats = NormShape("none", shape.silu), None, None
    elif stats is not None:
        _check_stats("stats", stats, x, shape.groups)
        stats = stats.clone(memory_format=torch.contiguous_format)
    elif shape.kind == "group":
        stats = group_norm_stats3d(x, shape.groups, shape.eps)

    out[:, :, : pad[4]].zero_()
    if not x.numel():
        return
    gain, shift = (None if v is None else v.to(torch.float32, copy=True) for v in (weight, bias))
    moments = () if stats is None else stats.unbind()
    frames = frames_of(x), frames_of(out[:, :, pad[4] :])
    job = NormJob(shape, *frames, gain, shift, moments, padding=(pad[2], pad[0]), border=border)
    with on_device(x.device):
        _backend_for(x, out).normalise(job)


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


def _allocate(x: Tensor, pad: Sequence[int], border: str) -> Tensor:
    return empty_channels_last(x, _padded_shape(x, pad, border), x.dtype)


register(
    "group_norm_silu_pad3d",
    "Tensor x, Tensor? weight, Tensor? bias, int num_groups, float eps, int[] pad, bool silu, "
    "str border, Tensor? stats",
    lambda x, weight, bias, groups, eps, pad, silu, border, stats: _allocate(x, pad, border),
    _run_group,
)
register(
    "rms_norm_silu_pad3d",
    "Tensor x, Tensor? weight, Tensor? bias, float eps, int[] pad, bool silu, str border",
    lambda x, weight, bias, eps, pad, silu, border: _allocate(x, pad, border),
    _run_rms,
)
register(
    "group_norm_stats3d",
    "Tensor x, int num_groups, float eps",
    lambda x, groups, eps: x.new_empty(_stats_shape(x, groups), dtype=torch.float32),
    _run_stats,
)
