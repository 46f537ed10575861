"""Launches the kernels that move frames into, out of and between bands (csrc/frame_io/)."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from torch import Tensor

from ._frames import EmitJob, IngestJob, ceil_div, first_frame
from ._launch import DTYPE_CODES, address, addresses, launch, layout
from ._tape import pointers_in

_TABLE = 16
_INGEST = struct.Struct(f"<3q2iq2i6i2f{2 * _TABLE}Q")
_EMIT = struct.Struct(f"<q2i3q2i2Q4i4f{4 * _TABLE}Q")
_COPY = struct.Struct(f"<{2 * _TABLE}Q{_TABLE}q")
_COPY_POINTERS = pointers_in(_COPY.format)
_COPY_BLOCK_BYTES = 16384
_INGEST_ROWS = 8


def _host_layout(clip: Tensor) -> tuple[int, ...]:
    return *clip.stride()[1:], clip.shape[3], DTYPE_CODES[clip.dtype]


def _frame_addresses(clip: Tensor, start: int) -> list[int]:
    pitch = clip.stride(0) * clip.element_size()
    return [clip.data_ptr() + (start + index) * pitch for index in range(_TABLE)]


def ingest(job: IngestJob) -> None:
    clip, outputs, taps, values, top = job
    height, width, channels = outputs[0].shape
    for start in range(0, len(outputs), _TABLE):
        frames = outputs[start : start + _TABLE]
        params = _INGEST.pack(
            *_host_layout(clip),
            *layout(outputs[0]),
            height,
            width,
            channels,
            clip.shape[1],
            top,
            taps,
            values.scale,
            values.offset,
            *_frame_addresses(clip, start),
            *addresses(frames, _TABLE),
        )
        grid = (ceil_div(width * channels // 8, 256), ceil_div(height, _INGEST_ROWS), len(frames))
        launch("halo_frame_io_ingest", clip.device, grid, 256, params)


def emit(job: EmitJob) -> None:
    _, height, width, channels = job.out.shape
    for start in range(0, len(job.inputs), _TABLE):
        inputs = job.inputs[start : start + _TABLE]
        table = [entry for taps in inputs for entry in addresses(taps, 3)]
        params = _EMIT.pack(
            *layout(first_frame(inputs[0])),
            *_host_layout(job.out),
            address(job.bias),
            job.not_finite.data_ptr(),
            height,
            width,
            len(inputs[0]),
            job.column_taps,
            *job.values,
            *table,
            *[0] * (3 * _TABLE - len(table)),
            *_frame_addresses(job.out, start),
        )
        grid = (ceil_div(width * channels, 256), height, len(inputs))
        launch("halo_frame_io_emit", job.out.device, grid, 256, params)


def copy(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Each pair is contiguous, of one dtype, and in whole aligned vectors."""
    for start in range(0, len(inputs), _TABLE):
        sources, targets = inputs[start : start + _TABLE], outputs[start : start + _TABLE]
        sizes = [source.nbytes for source in sources]
        tables = *addresses(targets, _TABLE), *addresses(sources, _TABLE)
        params = _COPY.pack(*tables, *sizes, *[0] * (_TABLE - len(sizes)))
        grid = (ceil_div(max(sizes), _COPY_BLOCK_BYTES), len(sizes), 1)
        device = sources[0].device
        launch("halo_frame_io_copy", device, grid, 256, params, pointers=_COPY_POINTERS)
