"""The self-test's cases for the norm, statistics and modulation kernels."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..selftest_case import BF16, FP16, FP32, Case, Trial, dtype_name
from . import launch, reference
from .spec import Border, NormJob, NormShape

_SIZE = (5, 45)
_RMS = NormShape("rms", silu=True, eps=1e-6)
_GROUP = NormShape("group", silu=True, groups=32, eps=1e-6)
_STATISTICS_TOLERANCE = 1e-3


class _Form(NamedTuple):
    label: str
    shape: NormShape
    #: 24 leaves threads spare, 96 and 512 spread a pixel over warps, and 128 keeps it in one.
    channels: int
    source: torch.dtype = FP16
    out: torch.dtype = FP16
    border: Border | None = None
    gain: bool = True
    shift: bool = True
    #: Whether the first input is a frame of zeros, and the last output unwanted.
    gaps: bool = False
    along_columns: bool = False


_EITHER_FORM = (
    _Form("RMS norm", _RMS, 96, shift=False),
    _Form("bf16 RMS norm with gaps", _RMS, 128, BF16, gaps=True),
    _Form("wide RMS norm, reflected", _RMS, 512, border="reflect", gain=False),
    _Form("GroupNorm, replicated", _GROUP, 128, border="replicate"),
    _Form("bf16 GroupNorm with gaps, zero-padded", _GROUP, 256, BF16, border="zero", gaps=True),
    _Form("SiLU alone", NormShape("none", silu=True), 24, gain=False, shift=False),
)
_DIRECT = (
    _Form("GroupNorm of 3 channels", NormShape("group", groups=32), 96, BF16, BF16, "reflect"),
    _Form("RMS norm with a floor", NormShape("rms", eps=0.3, floor=1.2), 24, FP16, BF16),
    _Form("padding alone", NormShape("none"), 40, BF16, BF16, "replicate", False, False),
)
_ALONG_COLUMNS = (
    _Form("GroupNorm along columns", _GROUP, 128, BF16, border="zero", along_columns=True),
    _Form("RMS norm along columns, reflected", _RMS, 96, border="reflect", along_columns=True),
)


def _normalise(winograd_m: int, form: _Form, trial: Trial) -> None:
    count, channels = winograd_m + 2, form.channels
    frames, width = (1, winograd_m * _SIZE[1]) if form.along_columns else (count, _SIZE[1])
    inputs: list[Tensor | None]
    inputs = [*trial.random(frames, _SIZE[0], width, channels, dtype=form.source, mean=0.3)]
    size, padding = ((_SIZE[0] + 2, _SIZE[1] + 3), (1, 2)) if form.border else (_SIZE, (0, 0))
    if form.along_columns:
        size, padding = (size[0], _SIZE[1]), (1, 1)
    outputs: list[Tensor | None] = [*trial.output(count, *size, channels, dtype=form.out)]
    stats: list[Tensor | None]
    stats = [*trial.random(frames, form.shape.groups, 2, dtype=FP32, deviation=0.3, mean=1)]
    if form.gaps:
        inputs[0] = stats[0] = outputs[-1] = None
    job = NormJob(
        form.shape,
        inputs,
        outputs,
        trial.random(channels, dtype=FP32) if form.gain else None,
        trial.random(channels, dtype=FP32) if form.shift else None,
        stats if form.shape.kind == "group" else (),
        winograd_m,
        padding,
        form.border or "zero",
        form.along_columns,
    )
    (launch if trial.native else reference).normalise(job)


def _measure(channels: int, dtype: torch.dtype, trial: Trial) -> None:
    norms = launch if trial.native else reference
    frames = trial.random(2, 35, 21, channels, dtype=dtype, mean=2)
    slots = norms.partial_slots(*frames.shape[1:])
    partials = trial.poisoned(2, _GROUP.units(channels), slots, 2, dtype=FP32).unbind()
    stats = trial.output(2, _GROUP.groups, 2, dtype=FP32, dense=True)
    norms.accumulate(frames.unbind(), partials)
    norms.finish(_GROUP, partials, stats.unbind(), frames[0].numel())


def _finish_many(trial: Trial) -> None:
    """More partial sums than a block takes in one sweep, as a large frame leaves."""
    shape, units, slots = NormShape("group", groups=2, eps=0.5), 4, 4500
    partials = trial.random(1, units, slots, 2, dtype=FP32, mean=0.5)
    stats = trial.output(1, shape.groups, 2, dtype=FP32, dense=True)
    norms = launch if trial.native else reference
    norms.finish(shape, partials.unbind(), stats.unbind(), units * slots)


def _modulate(dtype: torch.dtype, by_dtype: torch.dtype, side: int, trial: Trial) -> None:
    size, top = (2, 7, 24, 96), side - 1
    frames = trial.output(*size, dtype=dtype).copy_(trial.random(*size, dtype=dtype))
    by = trial.random(2, (top + 6) // side + 1, 24 // side, 2 * 96, dtype=by_dtype)
    (launch if trial.native else reference).modulate(frames.unbind(), by.unbind(), top)


CASES = [
    *(
        Case((name,), form.label, partial(_normalise, winograd_m, form))
        for name, winograd_m, forms in (
            ("halo_norm_f1", 1, _EITHER_FORM + _DIRECT),
            ("halo_norm_f2", 2, _EITHER_FORM),
            ("halo_norm_f4", 4, _EITHER_FORM + _ALONG_COLUMNS),
        )
        for form in forms
    ),
    *(
        Case(
            ("halo_norm_stats_partial", "halo_norm_stats_finish"),
            f"statistics of {channels} {dtype_name(dtype)} channels",
            partial(_measure, channels, dtype),
            _STATISTICS_TOLERANCE,
        )
        for channels in (96, 128)
        for dtype in (FP16, BF16)
    ),
    Case(("halo_norm_stats_finish",), "many partial sums", _finish_many, _STATISTICS_TOLERANCE),
    *(
        Case(
            ("halo_norm_modulate",),
            f"{dtype_name(dtype)} by {dtype_name(by_dtype)}",
            partial(_modulate, dtype, by_dtype, side),
        )
        for dtype, by_dtype, side in ((FP16, BF16, 3), (FP16, FP16, 1), (BF16, BF16, 2))
    ),
]
