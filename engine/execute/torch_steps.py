"""The steps that have no kernel of ours, in plain torch on ``[H, W, C]`` frames."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels_native.util import Frames, first_frame
from ..ir import Pool


def pool(stage: Pool, frames: Frames, residual: Tensor | None, out: Tensor) -> None:
    (height, width, _), side, first = out.shape, stage.side, first_frame(frames)
    cell = (len(frames), side, side)
    if stage.channel_major:
        deep = first.new_empty((height, width, first.shape[2], *cell))
        cells = deep.movedim(2, -1)
    else:
        cells = deep = first.new_empty((height, width, *cell, first.shape[2]))
    for frame, target in zip(frames, cells.unbind(2), strict=True):
        if frame is None:
            target.zero_()
        else:
            whole = frame[: height * side, : width * side]
            target.copy_(whole.view(height, side, width, side, -1).transpose(1, 2))
    groups = deep.view(height, width, stage.groups, -1)[:, :, : stage.channels]
    means = groups[..., 0] if groups.shape[3] == 1 else groups.mean(3)
    if residual is None:
        out.copy_(means)
    else:
        torch.add(means, residual, out=out)


def merge(stats: Sequence[Tensor], out: Tensor) -> None:
    """The statistics of equally large frames taken together. Epsilon passes through unchanged."""
    means, scales = torch.stack(list(stats)).unbind(2)
    spread, mean = torch.var_mean(means, 0, correction=0)
    torch.stack((mean, (scales.pow(-2).mean(0) + spread).rsqrt()), dim=1, out=out)


def patches(clip: Tensor, side: int) -> Tensor:
    """``[T, H, W, C]`` viewed as ``[T, H / side, W / side, C, column, row]``."""
    return clip.unfold(2, side, side).unfold(1, side, side)
