"""The ops of a windowed transformer in torch: the reference, and what runs without a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import HEAD_CHANNELS, FeedForwardJob, NeighbourhoodJob, reach, window_start

#: The frames, rows and columns of queries that share a mask, and the tokens of a feed-forward's
#: step. They bound what a call takes from torch's allocator.
_QUERY_TILE = (4, 16, 16)
_TOKEN_TILE = 8192


def _working_dtype(like: Tensor) -> torch.dtype:
    """16-bit products are slow on a CPU."""
    return like.dtype if like.is_cuda else torch.promote_types(like.dtype, torch.float32)


def _tiles(
    span: tuple[range, int, int], key_origin: int, step: int, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Along one axis: some queries, the keys that they reach, and which sees which."""
    queries, length, window = span
    for at in range(0, len(queries), step):
        own = queries[at : at + step]
        seen = reach(own, length, window)
        starts = torch.tensor([window_start(q, length, window) for q in own], device=device)
        offsets = torch.arange(seen.start, seen.stop, device=device) - starts[:, None]
        keys = slice(seen.start - key_origin, seen.stop - key_origin)
        yield slice(at, at + step), keys, (offsets >= 0) & (offsets < window)


def attend(job: NeighbourhoodJob) -> None:
    first = job.queries[0]
    dtype, heads = _working_dtype(first), first.shape[2] // HEAD_CHANNELS
    axes = zip(job.spans(), (*job.key_origin, 0), _QUERY_TILE, strict=True)
    for tile in product(*(_tiles(*axis, first.device) for axis in axes)):
        own, seen, (by_frame, by_row, by_column) = zip(*tile, strict=True)
        query, key, value = (
            torch.stack([frame[part[1:]] for frame in frames[part[0]]])
            .view(1, -1, heads, HEAD_CHANNELS)
            .transpose(1, 2)
            .to(dtype)
            for frames, part in ((job.queries, own), (job.keys, seen), (job.values, seen))
        )
        mask = by_frame[:, None, None, :, None, None] & by_row[:, None, None, :, None]
        mask = (mask & by_column[:, None, None, :]).reshape(query.shape[2], -1)
        result = F.scaled_dot_product_attention(query, key, value, mask, scale=job.scale)
        frames = result.transpose(1, 2).reshape(len(by_frame), len(by_row), len(by_column), -1)
        for out, frame in zip(job.outputs[own[0]], frames, strict=True):
            out[own[1:]] = frame


def feed_forward(job: FeedForwardJob) -> None:
    dtype, exact = _working_dtype(job.x), torch.promote_types(job.x.dtype, torch.float32)
    gate, up, down = (weight.to(dtype) for weight in (job.gate, job.up, job.down))
    gain = job.gain.to(exact) * (1 if job.scale is None else 1 + job.scale.to(exact))
    for x in job.x.split(_TOKEN_TILE):
        normed = F.rms_norm(x.to(exact), x.shape[1:], gain, job.eps)
        normed = (normed if job.shift is None else normed + job.shift).to(dtype)
        x.add_(F.linear(F.silu(F.linear(normed, gate)).mul_(F.linear(normed, up)), down))
