"""Ingest, emit and copy in plain torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import EmitJob, IngestJob


def ingest(job: IngestJob) -> None:
    clip, outputs, taps, values, top = job
    (height, width, _), channels = outputs[0].shape, clip.shape[3]
    for frame, out in zip(clip, outputs, strict=True):
        padded = F.pad(frame.float() * values.scale + values.offset, (0, 0, *[taps // 2] * 4))
        out.zero_()
        for tap in range(taps * taps):
            y, x = divmod(tap, taps)
            window = padded[top + y : top + y + height, x : x + width]
            out[..., tap * channels : (tap + 1) * channels] = window


def emit(job: EmitJob) -> None:
    _, _, width, channels = job.out.shape
    reach = job.column_taps // 2
    for frames, out in zip(job.inputs, job.out, strict=True):
        total = torch.zeros(out.shape, dtype=torch.float32, device=out.device)
        if job.bias is not None:
            total += job.bias
        for time_tap, frame in enumerate(frames):
            if frame is None:
                continue
            padded = F.pad(frame, (0, 0, reach, reach))
            for x in range(job.column_taps):
                first = (time_tap * job.column_taps + x) * channels
                total += padded[:, x : x + width, first : first + channels]
        job.not_finite.bitwise_or_(~total.isfinite().all())
        scale, offset, low, high = job.values
        out.copy_((total * scale + offset).clamp_(low, high))


def copy(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for source, target in zip(inputs, outputs, strict=True):
        target.copy_(source)
