"""Convolution jobs in plain torch: the reference, and cuDNN where we have no kernel of our own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..util import Frames, first_frame, round_up
from .spec import ConvJob, FilterShape, FilterValues


def _part_bytes(shape: FilterShape) -> list[int]:
    weights = shape.out_channels * shape.in_channels * shape.input_tile
    return [
        weights * shape.kernel[1] * shape.kernel[2] * shape.dtype.itemsize,
        4 * shape.out_channels * torch.float32.itemsize,
        shape.out_channels * shape.skip_channels * shape.skip_dtype.itemsize,
    ]


def packed_bytes(shape: FilterShape) -> int:
    return sum(round_up(size, 256) for size in _part_bytes(shape))


def _parts(shape: FilterShape, data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The channels-last weight, the four rows of bias, and the skip."""
    start, parts = 0, []
    for size in _part_bytes(shape):
        parts.append(data[start : start + size])
        start += round_up(size, 256)
    size5 = (shape.out_channels, shape.input_tile, *shape.kernel[1:], shape.in_channels)
    return (
        parts[0].view(shape.dtype).view(size5).permute(0, 4, 1, 2, 3),
        parts[1].view(torch.float32).view(4, shape.out_channels),
        parts[2].view(shape.skip_dtype).view(shape.out_channels, shape.skip_channels),
    )


def pack(shape: FilterShape, values: FilterValues, data: Tensor) -> None:
    weight, bias, skip = _parts(shape, data)
    source = values.weight
    if shape.winograd_m > 1:
        transform = torch.tensor(shape.transforms.filter, device=data.device)
        source = torch.einsum("st,oithw->oishw", transform, source.float())
    weight.copy_(source)
    bias.zero_()
    if values.bias is not None:
        rows = values.bias.reshape(-1, shape.out_channels)
        bias[: len(rows)] = rows
        if shape.factors.bias != 1:
            bias *= shape.factors.bias
    if values.skip is not None:
        skip.copy_(values.skip)


def convolve(jobs: Sequence[ConvJob]) -> None:
    by_filter: dict[int, list[ConvJob]] = {}
    for job in jobs:
        by_filter.setdefault(job.filter.data.data_ptr(), []).append(job)
    for same in by_filter.values():
        weight, bias, skip = _parts(same[0].filter.shape, same[0].filter.data)
        if same[0].filter.shape.winograd_m > 1:
            for job in same:
                _finish(job, _winograd_sums(job, weight), bias, skip)
            continue
        for run, frames in _sliding_runs(same):
            sums = _conv3d(run[0], _stack(frames), weight)
            for index, job in enumerate(run):
                _finish(job, sums[index : index + 1], bias, skip)


def _sliding_runs(jobs: list[ConvJob]) -> Iterator[tuple[list[ConvJob], list[Tensor | None]]]:
    """Groups jobs whose windows slide by one frame, which make one 3-D convolution."""
    run, frames = jobs[:1], list(jobs[0].inputs)
    for job in jobs[1:]:
        if all(a is b for a, b in zip(run[-1].inputs[1:], job.inputs, strict=False)):
            run.append(job)
            frames.append(job.inputs[-1])
        else:
            yield run, frames
            run, frames = [job], list(job.inputs)
    yield run, frames


def _stack(frames: Frames) -> Tensor:
    """The frames as one tensor, without a copy if they follow one another in one storage."""
    first = first_frame(frames)
    pitch, storage = first.numel() * first.element_size(), first.untyped_storage().data_ptr()
    if first.is_contiguous() and all(
        frame is not None
        and frame.data_ptr() == first.data_ptr() + index * pitch
        and frame.untyped_storage().data_ptr() == storage
        for index, frame in enumerate(frames)
    ):
        return first.as_strided((len(frames), *first.shape), (first.numel(), *first.stride()))
    return torch.stack([torch.zeros_like(first) if frame is None else frame for frame in frames])


def _conv3d(job: ConvJob, clip: Tensor, weight: Tensor) -> Tensor:
    """Torch pads both sides alike, so this pads generously and cuts the result to size."""
    size = first_frame(job.outputs).shape
    padding, cuts = [], []
    for axis, step in enumerate(job.filter.shape.stride):
        before = job.padding[axis]
        after = (size[axis] - 1) * step + weight.shape[3 + axis] - before - clip.shape[1 + axis]
        extra = round_up(max(after - before, -before, 0), step)
        padding.append(before + extra)
        cuts.append(slice(extra // step, extra // step + size[axis]))
    if clip.device.type == "cpu":
        clip, weight = clip.float(), weight.float()
    stride = (1, *job.filter.shape.stride)
    sums = F.conv3d(clip.permute(3, 0, 1, 2)[None], weight, None, stride, (0, *padding))
    return sums[0].permute(1, 2, 3, 0)[:, cuts[0], cuts[1]]


def _winograd_sums(job: ConvJob, weight: Tensor) -> Tensor:
    clip = _stack(job.inputs).float()
    passes = [
        _conv3d(job, clip[index : index + 1], weight[:, :, index : index + 1].float())
        for index in range(len(clip))
    ]
    mix = torch.tensor(job.filter.shape.transforms.output, device=clip.device)
    return torch.einsum("fs,shwc->fhwc", mix, torch.cat(passes))


def _finish(job: ConvJob, sums: Tensor, bias: Tensor, skip: Tensor) -> None:
    bias, factors = bias.to(sums.dtype), job.filter.shape.factors
    if factors.filter != 1:
        sums *= factors.filter
    for index, out in enumerate(job.outputs):
        if out is None:
            continue
        total = sums[index]
        row, column = job.edge
        if column >= 0:
            inside = 0 <= row < len(total)
            total[:, column] += bias[2]
            if inside:
                total[row] += bias[1]
                total[row, column] += bias[3] - bias[1] - bias[2]
        if job.skips and (source := job.skips[index]) is not None:
            total.add_(F.linear(source.to(total.dtype), skip.to(total.dtype)), alpha=factors.skip)
        if job.residuals and (residual := job.residuals[index]) is not None:
            torch.add(total.add_(bias[0]), residual, out=out)
        else:
            torch.add(total, bias[0], out=out)
