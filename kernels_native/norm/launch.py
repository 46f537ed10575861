"""Launches the norm, modulation and statistics kernels (csrc/norm/)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

from torch import Tensor

from ..catalog import MODULATE, NORM_MAX_FRAMES, NORMS, STATS_FINISH, STATS_PARTIAL, abi
from ..conv import winograd
from ..runtime import address, addresses, launch, layout
from ..util import ceil_div, first_frame, round_up
from .spec import NormJob, NormShape

MAX_CHANNELS = 2048
MAX_ROWS = 65535

_KINDS, _BORDERS = abi.codes(abi.NORM_KINDS), abi.codes(abi.BORDERS)
_STATS_ROWS = 33
# Small blocks stagger their loads and their arithmetic, which keeps the memory busier.
_NORM_THREADS = 128
_LOG2_E = math.log2(math.e)


@cache
def _transform(
    winograd_m: int, points: winograd.Points, present: tuple[bool, ...]
) -> tuple[float, ...]:
    entries: list[float] = []
    for row in winograd.input_transform(winograd_m, points, present):
        entries += row
        entries += [0.0] * (abi.NORM_MAX_INPUT_TILE - len(row))
    return tuple(entries)


def _block(channels: int, threads: int) -> tuple[int, int]:
    """The pixels and threads of a block whose threads each own eight channels."""
    pixels = max(threads // (channels // 8), 1)
    return pixels, pixels * (channels // 8)


def normalise(job: NormJob) -> None:
    source, out = first_frame(job.inputs), first_frame(job.outputs)
    height, width, channels = source.shape
    shape, winograd_m = job.shape, job.winograd_m
    if winograd_m > 1 and not shape.silu:
        raise ValueError("the Winograd form of the norm always applies SiLU")
    pixels, threads = _block(round_up(channels, 32), _NORM_THREADS)
    if winograd_m > 1:
        input_tile = batch = winograd_m + 2
    else:
        input_tile, batch, pixels = 1, NORM_MAX_FRAMES, pixels * abi.NORM_PIXELS_PER_THREAD
    # A frame of zeros has no statistics, and may read any.
    stats = [first_frame(job.stats) if entry is None else entry for entry in job.stats]
    frames = job.inputs
    if job.along_columns:
        frames, stats = [source] * batch, stats * batch
    for start in range(0, len(frames), batch):
        inputs = frames[start : start + batch]
        present = tuple([frame is not None for frame in inputs])
        params = abi.NORM.pack(
            in_layout=layout(source),
            out_layout=layout(out),
            gain=address(job.gain),
            shift=address(job.shift),
            height=height,
            width=width,
            channels=channels,
            out_width=out.shape[1],
            top=job.padding[0],
            left=job.padding[1],
            item_step=job.along_columns,
            border=_BORDERS[job.border],
            kind=_KINDS[shape.kind],
            slope=-_LOG2_E if shape.silu else 0.0,
            offset=0.0 if shape.silu else -math.inf,
            groups_per_channel=shape.groups / channels,
            eps=shape.eps,
            floor=shape.floor,
            transform=_transform(winograd_m, job.winograd_points, present)
            if winograd_m > 1
            else (),
            inputs=addresses(inputs),
            outputs=addresses(job.outputs[start : start + batch]),
            stats=addresses(stats[start : start + batch]),
        )
        grid = (ceil_div(out.shape[1], pixels), out.shape[0], len(inputs) // input_tile)
        launch(NORMS[winograd_m].name, out.device, grid, params, threads=threads)


def modulate(frames: Sequence[Tensor], by: Sequence[Tensor], top: int) -> None:
    height, width, channels = frames[0].shape
    across = ceil_div(width * channels // 8, MODULATE.threads)
    for start in range(0, len(frames), NORM_MAX_FRAMES):
        own = slice(start, start + NORM_MAX_FRAMES)
        params = abi.MODULATE.pack(
            layout=layout(frames[0]),
            by_layout=layout(by[0]),
            height=height,
            width=width,
            channels=channels,
            side=width // by[0].shape[1],
            top=top,
            frames=addresses(frames[own]),
            by=addresses(by[own]),
        )
        grid = (across, ceil_div(height, abi.MODULATE_ROWS), len(frames[own]))
        launch(MODULATE.name, frames[0].device, grid, params)


def partial_slots(height: int, width: int, channels: int) -> int:
    pixels, _ = _block(channels, STATS_PARTIAL.threads)
    return 2 * ceil_div(width, pixels) * ceil_div(height, _STATS_ROWS)


def accumulate(frames: Sequence[Tensor], partials: Sequence[Tensor]) -> None:
    height, width, channels = frames[0].shape
    pixels, threads = _block(channels, STATS_PARTIAL.threads)
    for start in range(0, len(frames), NORM_MAX_FRAMES):
        own = slice(start, start + NORM_MAX_FRAMES)
        params = abi.STATS_PARTIAL.pack(
            layout=layout(frames[0]),
            height=height,
            width=width,
            channels=channels,
            unit=channels // len(partials[0]),
            pitch=partials[0].stride(0) // 2,
            rows=_STATS_ROWS,
            inputs=addresses(frames[own]),
            partials=addresses(partials[own]),
        )
        grid = (ceil_div(width, pixels), ceil_div(height, _STATS_ROWS), len(frames[own]))
        launch(STATS_PARTIAL.name, frames[0].device, grid, params, threads=threads)


def finish(
    shape: NormShape, partials: Sequence[Tensor], stats: Sequence[Tensor], frame_values: int
) -> None:
    units, slots, _ = partials[0].shape
    for start in range(0, len(partials), NORM_MAX_FRAMES):
        own = slice(start, start + NORM_MAX_FRAMES)
        params = abi.STATS_FINISH.pack(
            inverse_count=shape.groups / frame_values,
            run=units // shape.groups * slots,
            eps=shape.eps,
            partials=addresses(partials[own]),
            stats=addresses(stats[own]),
        )
        grid = (shape.groups, len(partials[own]), 1)
        launch(STATS_FINISH.name, partials[0].device, grid, params)
