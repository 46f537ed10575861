"""Turns convolution jobs into launches, of either kernel (csrc/conv/params.cuh)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..catalog import CONV_BOX_COLUMNS, CONV_CHUNK, CONV_TILE_COLUMNS, abi
from ..runtime import DTYPE_CODES, addresses, card, launch, layout, tensor_map
from ..util import ceil_div, first_frame
from .packing import Layout
from .spec import ConvJob

#: By Winograd's m: the order in which a job's frames leave (csrc/conv/winograd.cuh).
_FRAME_ORDER = {2: (0, 1), 4: (2, 1, 0, 3)}

_CLUSTER = 2
_STAGGER_CYCLES = 1500


class _Source(NamedTuple):
    """Frames of one size, addressed as ``base + (index << shift)``."""

    base: int
    shift: int
    packed: bytes
    #: What makes its tensor map; empty for the mma kernel, which has none.
    map_arguments: tuple[Any, ...]


_NO_SOURCE = _Source(0, 0, b"", ())


class Prepared(NamedTuple):
    device: torch.device
    blocks: int
    params: bytes
    shared_bytes: int
    cluster: int
    maps: list[tuple[int, tuple[Any, ...]]]

    def launch(self, kernel: str) -> None:
        device, blocks, params, shared_bytes, cluster, maps = self
        grid = (blocks, 1, 1)
        launch(kernel, device, grid, params, shared_bytes=shared_bytes, cluster=cluster, maps=maps)


def convolve(jobs: Sequence[ConvJob], layouts: Sequence[Layout]) -> None:
    """``layouts`` has that of each job's filter. They share one tile."""
    skips = len(jobs[0].skips)
    most = max(len(job.inputs) for job in jobs) * len(layouts[0].planes) + skips
    launches = ceil_div(len(jobs), min(abi.CONV_MAX_JOBS, abi.CONV_MAX_SEGMENTS // most))
    size = ceil_div(len(jobs), launches)
    for start in range(0, len(jobs), size):
        prepared = prepare(jobs[start : start + size], layouts[start : start + size])
        prepared.launch(layouts[0].tile.name)


def prepare(jobs: Sequence[ConvJob], layouts: Sequence[Layout]) -> Prepared:
    """For jobs that one launch can take."""
    where = layouts[0]
    model, tile, pipeline = jobs[0], where.tile, where.pipeline
    out = first_frame(model.outputs)
    height, width, channels = out.shape
    inputs = [frame for job in jobs for frame in job.inputs if frame is not None]
    skips = [frame for job in jobs for frame in job.skips if frame is not None]
    box_rows = tile.rows + where.planes[0][0].rows - 1
    is_wgmma = tile.instruction == "wgmma"
    sources = (
        _source(inputs, model.filter.shape.stride, box_rows, is_wgmma),
        _source(skips, (1, 1), tile.rows, is_wgmma),
    )
    segments: list[bytes] = []
    packed_jobs = [
        _pack_job(job, own, sources, segments) for job, own in zip(jobs, layouts, strict=True)
    ]

    column_tiles = ceil_div(width, CONV_TILE_COLUMNS)
    pixel_tiles = column_tiles * ceil_div(height, tile.rows)
    cluster = _CLUSTER if is_wgmma else 1
    blocks = where.channel_tiles * len(jobs) * ceil_div(pixel_tiles, cluster) * cluster
    if is_wgmma:
        blocks = min(blocks, card(out.device.index).multiprocessors // cluster * cluster)

    a, b = model.filter.shape.winograd_points
    params = abi.CONV.pack(
        maps=[tensor_map(*s.map_arguments) if s.map_arguments else b"" for s in sources],
        sources=[source.packed for source in sources],
        out=layout(out),
        residual=layout(first_frame(model.residuals) if model.residuals else out),
        height=height,
        width=width,
        channels=channels,
        job_count=len(jobs),
        channel_tiles=where.channel_tiles,
        column_tiles=column_tiles,
        pixel_tiles=pixel_tiles,
        stats_pitch=first_frame(model.partials).stride(0) // 2 if model.partials else 0,
        mix=(a**2, b**2 - a**2, a, b),
        pixel_stages=pipeline.pixel_stages,
        pixel_stage_bytes=pipeline.pixel_stage_bytes,
        weight_stages=pipeline.weight_stages,
        weight_stage_bytes=pipeline.weight_stage_bytes,
        cluster=cluster,
        stagger_cycles=_STAGGER_CYCLES,
        jobs=packed_jobs,
        segments=segments,
    )
    maps = [
        (abi.CONV.offsets["maps"] + index * abi.TENSOR_MAP.size, source.map_arguments)
        for index, source in enumerate(sources)
        if source.map_arguments
    ]
    return Prepared(out.device, blocks, params, pipeline.shared_bytes, cluster, maps)


def _source(frames: list[Tensor], stride: tuple[int, int], box_rows: int, has_map: bool) -> _Source:
    if not frames:
        return _NO_SOURCE
    starts = [frame.data_ptr() for frame in frames]
    height, width, channels = frames[0].shape
    base, unit, count = _addressing(frames[0], starts)
    shift = unit.bit_length() - 1
    packed = abi.CONV_SOURCE.pack(
        base=base,
        layout=layout(frames[0]),
        height=height,
        width=width,
        channels=channels,
        step_y=stride[0],
        step_x=stride[1],
        frame_shift=shift,
        box_rows=box_rows,
    )
    if not has_map:
        return _Source(base, shift, packed, ())
    row_stride, pixel_stride = 2 * frames[0].stride(0), 2 * frames[0].stride(1)
    # The outer dimension overlaps the inner ones: it is only a way to reach any frame's start.
    arguments = (
        base,
        (channels, width, height, count),
        (pixel_stride if width > 1 else 16, row_stride if height > 1 else 16, unit),
        (CONV_CHUNK, CONV_BOX_COLUMNS * stride[1], box_rows * stride[0], 1),
        (1, stride[1], stride[0], 1),
    )
    return _Source(base, shift, packed, arguments)


def _addressing(frame: Tensor, starts: list[int]) -> tuple[int, int, int]:
    """A base, a unit and a count of units that reach every start with a 32-bit index."""
    storage = frame.untyped_storage()
    extent = 2 * sum((n - 1) * step for n, step in zip(frame.shape, frame.stride(), strict=True))
    base, reach = storage.data_ptr(), storage.nbytes() - extent - 2
    # The whole storage if it can be, so that all launches on one size of frame share a tensor map.
    if reach < 16 << 31 and base % 16 == 0 and base <= min(starts) and max(starts) <= base + reach:
        return base, 16, reach // 16 + 1
    base, shared_bits = min(starts), 1 << 20
    for start in starts:
        shared_bits |= start - base
    unit = shared_bits & -shared_bits
    return base, unit, (max(starts) - base) // unit + 1


def _pack_job(
    job: ConvJob, where: Layout, sources: tuple[_Source, _Source], segments: list[bytes]
) -> bytes:
    """Appends the job's segments, phase by phase in the order that run_job takes them."""
    shape, weights = job.filter.shape, job.filter.data.data_ptr()
    dtype = DTYPE_CODES[shape.dtype]
    top, left = job.padding

    def add_input(index: int) -> None:
        frame = job.inputs[index]
        if frame is None:
            return
        for plane, offset in where.planes:
            segments.append(
                abi.CONV_SEGMENT.pack(
                    weights=weights + index * where.frame_pitch + offset,
                    tile_pitch=where.tile_pitch,
                    frame=(frame.data_ptr() - sources[0].base) >> sources[0].shift,
                    y=plane.first_row - top,
                    x=plane.first_column - left,
                    rows=plane.rows,
                    columns=plane.columns,
                    source=0,
                    dtype=dtype,
                    chunks=where.chunks,
                )
            )

    def add_skip(index: int) -> None:
        frame = job.skips[index] if index < len(job.skips) else None
        if frame is None:
            return
        segments.append(
            abi.CONV_SEGMENT.pack(
                weights=weights + where.skip_offset,
                tile_pitch=where.tile_pitch,
                frame=(frame.data_ptr() - sources[1].base) >> sources[1].shift,
                y=0,
                x=0,
                rows=1,
                columns=1,
                source=1,
                dtype=DTYPE_CODES[shape.skip_dtype],
                chunks=ceil_div(shape.skip_channels, CONV_CHUNK),
            )
        )

    begins = [len(segments)]
    if shape.winograd_m == 1:
        for index in range(shape.input_tile):
            add_input(index)
        add_skip(0)
        begins.append(len(segments))
    else:
        for index in range(1, shape.winograd_m + 1):
            add_input(index)
            begins.append(len(segments))
        for frame in _FRAME_ORDER[shape.winograd_m]:
            if frame in (0, shape.winograd_m - 1) and job.outputs[frame] is not None:
                add_input(0 if frame == 0 else shape.winograd_m + 1)
            add_skip(frame)
            begins.append(len(segments))

    return abi.CONV_JOB.pack(
        affine=weights + where.affine_offset,
        out=addresses(job.outputs),
        residual=addresses(job.residuals),
        stats=addresses(job.partials),
        edge_y=job.edge[0],
        edge_x=job.edge[1],
        phase_begin=begins,
    )
