"""Launches the kernels that move frames into, out of and between bands (csrc/frame_io/)."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..catalog import COPY, EMIT, EMIT_MAX_FRAME_TAPS, FRAME_IO_MAX_FRAMES, INGEST, abi
from ..runtime import DTYPE_CODES, address, addresses, launch, layout
from ..util import ceil_div, first_frame
from .spec import EmitJob, IngestJob


def _strided_layout(clip: Tensor) -> bytes:
    _, row_stride, pixel_stride, channel_stride = clip.stride()
    return abi.STRIDED_LAYOUT.pack(
        row_stride=row_stride,
        pixel_stride=pixel_stride,
        channel_stride=channel_stride,
        channels=clip.shape[3],
        dtype=DTYPE_CODES[clip.dtype],
    )


def _frame_addresses(clip: Tensor, start: int) -> list[int]:
    base, pitch = clip.data_ptr(), clip.stride(0) * clip.element_size()
    return [base + (start + index) * pitch for index in range(FRAME_IO_MAX_FRAMES)]


def ingest(job: IngestJob) -> None:
    clip, outputs, taps, values, top = job
    height, width, channels = outputs[0].shape
    across = ceil_div(width * channels // 8, INGEST.threads)
    for start in range(0, len(outputs), FRAME_IO_MAX_FRAMES):
        frames = outputs[start : start + FRAME_IO_MAX_FRAMES]
        params = abi.INGEST.pack(
            in_layout=_strided_layout(clip),
            out_layout=layout(outputs[0]),
            height=height,
            width=width,
            out_channels=channels,
            in_height=clip.shape[1],
            top=top,
            taps=taps,
            scale=values.scale,
            offset=values.offset,
            inputs=_frame_addresses(clip, start),
            outputs=addresses(frames),
        )
        grid = (across, ceil_div(height, abi.INGEST_ROWS), len(frames))
        launch(INGEST.name, clip.device, grid, params)


def emit(job: EmitJob) -> None:
    _, height, width, channels = job.out.shape
    for start in range(0, len(job.inputs), FRAME_IO_MAX_FRAMES):
        inputs = job.inputs[start : start + FRAME_IO_MAX_FRAMES]
        table: list[int] = []
        for taps in inputs:
            table += addresses(taps) + [0] * (EMIT_MAX_FRAME_TAPS - len(taps))
        params = abi.EMIT.pack(
            in_layout=layout(first_frame(inputs[0])),
            out_layout=_strided_layout(job.out),
            bias=address(job.bias),
            not_finite=job.not_finite.data_ptr(),
            height=height,
            width=width,
            frame_taps=len(inputs[0]),
            column_taps=job.column_taps,
            scale=job.values.scale,
            offset=job.values.offset,
            low=job.values.low,
            high=job.values.high,
            inputs=table,
            outputs=_frame_addresses(job.out, start),
        )
        grid = (ceil_div(width * channels, EMIT.threads), height, len(inputs))
        launch(EMIT.name, job.out.device, grid, params)


def copy(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Each pair is contiguous, of one dtype, and in whole aligned vectors."""
    for start in range(0, len(inputs), FRAME_IO_MAX_FRAMES):
        own = slice(start, start + FRAME_IO_MAX_FRAMES)
        sizes = [source.nbytes for source in inputs[own]]
        params = abi.COPY.pack(
            outputs=addresses(outputs[own]), inputs=addresses(inputs[own]), bytes=sizes
        )
        grid = (ceil_div(max(sizes), abi.COPY_BLOCK_BYTES), len(sizes), 1)
        launch(COPY.name, inputs[0].device, grid, params)
