"""Launches the norm, modulation and statistics kernels (csrc/norm/)."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import cache

from torch import Tensor

from . import _winograd
from ._frames import NormJob, NormShape, ceil_div, first_frame, round_up
from ._launch import address, addresses, launch, layout
from ._tape import pointers_in

MAX_CHANNELS = 2048
MAX_ROWS = 65535

_TABLE = 48
_NORM = struct.Struct(f"<q2iq2i2Q8i5f144s4x{3 * _TABLE}Q")
_MODULATE = struct.Struct(f"<q2iq2i6i{2 * _TABLE}Q")
_PARTIAL = struct.Struct(f"<q2i6i{2 * _TABLE}Q")
_FINISH = struct.Struct(f"<dif{2 * _TABLE}Q")
_POINTERS = {each: pointers_in(each.format) for each in (_NORM, _MODULATE, _PARTIAL, _FINISH)}
_KINDS = {"none": 0, "group": 1, "rms": 2}
_BORDERS = {"zero": 0, "reflect": 1, "replicate": 2}
_ACTIVATIONS = {True: (-math.log2(math.e), 0.0), False: (0.0, -math.inf)}
_STATS_ROWS = 33
_MODULATE_ROWS = 4
# Small blocks stagger their loads and their arithmetic, which keeps the memory busier.
_NORM_THREADS = 128


@cache
def _transform(frames: int, present: tuple[bool, ...]) -> bytes:
    padding = [0.0] * (6 - len(present))
    return b"".join(
        struct.pack(
            "<6f", *(entry * real for entry, real in zip(row, present, strict=True)), *padding
        )
        for row in _winograd.transforms(frames).input
    )


def _block(channels: int, threads: int = 256) -> tuple[int, int]:
    """The pixels and threads of a block whose threads each own eight channels."""
    pixels = max(threads // (channels // 8), 1)
    return pixels, pixels * (channels // 8)


def normalise(job: NormJob) -> None:
    source, out = first_frame(job.inputs), first_frame(job.outputs)
    run = job.frames + 2 if job.frames > 1 else 1
    pixels, threads = _block(round_up(source.shape[2], 32), _NORM_THREADS)
    columns = ceil_div(out.shape[1], pixels * (4 if run == 1 else 1))
    if run > 1 and not job.shape.silu:
        raise ValueError("the Winograd form of the norm always applies SiLU")
    # A frame of zeros has no statistics, and may read any.
    stats = [first_frame(job.stats) if entry is None else entry for entry in job.stats]
    batch = _TABLE if run == 1 else run
    for start in range(0, len(job.inputs), batch):
        inputs = job.inputs[start : start + batch]
        present = tuple([frame is not None for frame in inputs])
        params = _NORM.pack(
            *layout(source),
            *layout(out),
            address(job.gain),
            address(job.shift),
            *source.shape,
            out.shape[1],
            *job.padding,
            _BORDERS[job.border],
            _KINDS[job.shape.kind],
            *_ACTIVATIONS[job.shape.silu],
            job.shape.groups / source.shape[2],
            job.shape.eps,
            job.shape.floor,
            _transform(job.frames, present) if run > 1 else b"",
            *addresses(inputs, _TABLE),
            *addresses(job.outputs[start : start + batch], _TABLE),
            *addresses(stats[start : start + batch], _TABLE),
        )
        grid = (columns, out.shape[0], len(inputs) // run)
        name = f"halo_norm_f{job.frames}"
        launch(name, out.device, grid, threads, params, pointers=_POINTERS[_NORM])


def modulate(frames: Sequence[Tensor], by: Sequence[Tensor], top: int) -> None:
    height, width, channels = frames[0].shape
    blocks = ceil_div(width * channels // 8, 256), ceil_div(height, _MODULATE_ROWS)
    for start in range(0, len(frames), _TABLE):
        own = slice(start, start + _TABLE)
        params = _MODULATE.pack(
            *layout(frames[0]),
            *layout(by[0]),
            height,
            width,
            channels,
            width // by[0].shape[1],
            top,
            0,
            *addresses(frames[own], _TABLE),
            *addresses(by[own], _TABLE),
        )
        grid, pointers = (*blocks, len(frames[own])), _POINTERS[_MODULATE]
        launch("halo_norm_modulate", frames[0].device, grid, 256, params, pointers=pointers)


def partial_slots(height: int, width: int, channels: int) -> int:
    return 2 * ceil_div(width, _block(channels)[0]) * ceil_div(height, _STATS_ROWS)


def accumulate(frames: Sequence[Tensor], partials: Sequence[Tensor]) -> None:
    height, width, channels = frames[0].shape
    pixels, threads = _block(channels)
    for start in range(0, len(frames), _TABLE):
        inputs = frames[start : start + _TABLE]
        params = _PARTIAL.pack(
            *layout(frames[0]),
            *frames[0].shape,
            channels // len(partials[0]),
            partials[0].stride(0) // 2,
            _STATS_ROWS,
            *addresses(inputs, _TABLE),
            *addresses(partials[start : start + _TABLE], _TABLE),
        )
        grid = (ceil_div(width, pixels), ceil_div(height, _STATS_ROWS), len(inputs))
        launch(
            "halo_norm_stats_partial",
            frames[0].device,
            grid,
            threads,
            params,
            pointers=_POINTERS[_PARTIAL],
        )


def finish(
    shape: NormShape, partials: Sequence[Tensor], stats: Sequence[Tensor], frame_values: int
) -> None:
    units, slots, _ = partials[0].shape
    for start in range(0, len(partials), _TABLE):
        inputs = partials[start : start + _TABLE]
        params = _FINISH.pack(
            shape.groups / frame_values,
            units // shape.groups * slots,
            shape.eps,
            *addresses(inputs, _TABLE),
            *addresses(stats[start : start + _TABLE], _TABLE),
        )
        launch(
            "halo_norm_stats_finish",
            inputs[0].device,
            (shape.groups, len(inputs), 1),
            1024,
            params,
            pointers=_POINTERS[_FINISH],
        )
