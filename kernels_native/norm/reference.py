"""Norms and statistics in plain torch, computed in fp32."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conv import winograd
from ..util import first_frame
from .spec import NormJob, NormShape


def partial_slots(height: int, width: int, channels: int) -> int:
    """Two: each sum is kept as an fp32 value and its fp32 remainder."""
    return 2


def accumulate(frames: Sequence[Tensor], partials: Sequence[Tensor]) -> None:
    for frame, out in zip(frames, partials, strict=True):
        units = frame.float().unflatten(2, (len(out), -1))
        variance, mean = (v.cpu().double() for v in torch.var_mean(units, (0, 1, 3), correction=0))
        sums = torch.stack((mean, variance + mean**2), dim=1) * (frame.numel() // len(out))
        out.copy_(torch.stack((sums.float(), (sums - sums.float()).float()), dim=1))


def finish(
    shape: NormShape, partials: Sequence[Tensor], stats: Sequence[Tensor], frame_values: int
) -> None:
    for parts, out in zip(partials, stats, strict=True):
        # On the CPU, because some devices have no fp64.
        sums = parts.cpu().double().view(shape.groups, -1, 2).sum(1)
        mean, mean_square = (sums * (shape.groups / frame_values)).unbind(1)
        scale = torch.rsqrt((mean_square - mean**2).clamp(min=0) + shape.eps)
        out.copy_(torch.stack((mean, scale), dim=1).float())


def normalise(job: NormJob) -> None:
    m, (height, width, channels) = job.winograd_m, first_frame(job.outputs).shape
    run = m + 2 if m > 1 else 1
    for start in range(0, len(job.inputs), run):
        if job.along_columns:
            padded = _normalised(job, 0, (height, m * width + 2, channels))
            frames = list(padded.unfold(1, run, m).unbind(3))
        else:
            size = height, width, channels
            frames = [_normalised(job, index, size) for index in range(start, start + run)]
        if run > 1:
            frames = _transformed(frames, winograd.transforms(m, job.winograd_points).input)
        for frame, out in zip(frames, job.outputs[start : start + run], strict=True):
            if out is not None:
                out.copy_(frame)


def modulate(frames: Sequence[Tensor], by: Sequence[Tensor], top: int) -> None:
    for frame, coarse in zip(frames, by, strict=True):
        side = frame.shape[1] // coarse.shape[1]
        rows = coarse.to(frame.dtype)[:, None].expand(-1, side, -1, -1).flatten(0, 1)
        scale, shift = rows[top : top + len(frame), :, None].chunk(2, dim=3)
        cells = frame.unflatten(1, (-1, side))
        torch.addcmul(shift, cells, scale, out=cells)


def _transformed(frames: list[Tensor], rows: winograd.Matrix) -> list[Tensor]:
    """Works on differences from one frame, so that equal frames cancel as they do in the kernel."""
    mix, pivot = torch.tensor(rows, device=frames[1].device), frames[1]
    passes = torch.einsum("sf,fhwc->shwc", mix, torch.stack(frames).sub_(pivot))
    return [each.add_(pivot, alpha=sum(row)) for each, row in zip(passes, rows, strict=True)]


def _normalised(job: NormJob, index: int, size: tuple[int, int, int]) -> Tensor:
    source, shape = job.inputs[index], job.shape
    if source is None:
        return torch.zeros(size, dtype=torch.float32, device=first_frame(job.outputs).device)
    frame = source.float()
    if shape.kind == "group":
        mean, scale = first_frame(job.stats[index : index + 1])[:, :, None].unbind(1)
        frame = ((frame.unflatten(2, (shape.groups, -1)) - mean) * scale).flatten(2)
    elif shape.kind == "rms":
        mean_square = frame.square().mean(2, keepdim=True) + shape.eps
        frame = frame * mean_square.clamp_(min=shape.floor**2).rsqrt_()
    if job.gain is not None:
        frame = frame * job.gain
    if job.shift is not None:
        frame = frame + job.shift
    if shape.silu:
        frame = F.silu(frame)
    if frame.shape == size:
        return frame
    (top, left), (height, width, _) = job.padding, frame.shape
    widths = (left, size[1] - width - left, top, size[0] - height - top)
    mode = "constant" if job.border == "zero" else job.border
    return F.pad(frame.permute(2, 0, 1), widths, mode).permute(1, 2, 0)
