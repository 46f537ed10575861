"""Timings taken on the user's own card, where the project has none: once, and then remembered."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from . import _backend, _cache
from ._backend import Backend
from ._frames import ConvJob, Filter, FilterShape, FilterValues, NormJob, NormShape, ceil_div
from ._launch import card
from ._selftest import TESTED_CAPABILITIES

_FRAMES = 4
_ROWS = 96
_BLOCKS_A_MULTIPROCESSOR = 4
# cuDNN has to win clearly: in a whole decode it also costs a copy and memory that are not timed.
_CUDNN_MARGIN = 0.9
_HALF_MARGIN = 0.85


def _best_seconds(work: Callable[[], None]) -> float:
    work()
    times = []
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return float(min(times))


def _seconds(shape: FilterShape, device: torch.device) -> float:
    """One step of a layer with its norm pass, on frames just large enough to fill the card."""
    blocks = _BLOCKS_A_MULTIPROCESSOR * card(device.index).multiprocessors
    width = 16 * ceil_div(blocks, _ROWS // 24 * ceil_div(shape.out_channels, 32))
    generator = torch.Generator(device).manual_seed(0)

    def random(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=shape.dtype)

    packed = Filter(
        shape, torch.empty(_backend.packed_bytes(shape), dtype=torch.uint8, device=device)
    )
    weight = random(shape.out_channels, shape.in_channels, *shape.kernel) / 64
    _backend.pack(shape, FilterValues(weight), packed.data)
    groups = _FRAMES // shape.frames
    pitch = 1 if shape.frames == 1 else shape.slices
    size = (_ROWS * shape.stride[0], width * shape.stride[1], shape.in_channels)
    inputs = random((groups - 1) * pitch + shape.slices, *size).unbind()
    outputs = random(_FRAMES, _ROWS, width, shape.out_channels).unbind()
    jobs = [
        ConvJob(
            packed,
            inputs[group * pitch : group * pitch + shape.slices],
            outputs[group * shape.frames : (group + 1) * shape.frames],
            (shape.kernel[1] // 2, shape.kernel[2] // 2),
        )
        for group in range(groups)
    ]

    def step() -> None:
        norm = NormShape("rms", silu=True, eps=1e-6)
        Backend("cudnn").normalise(NormJob(norm, inputs, inputs, frames=shape.frames))
        _backend.convolve(jobs)

    with torch.cuda.device(device):
        return _best_seconds(step)


@cache
def _is_faster(challenger: FilterShape, holder: FilterShape, margin: float, index: int) -> bool:
    key = f"faster/{card(index).name}/{torch.__version__}/{challenger}/{holder}"
    answer = _cache.recall(key)
    if not isinstance(answer, bool):
        device = torch.device("cuda", index)
        answer = _seconds(challenger, device) < margin * _seconds(holder, device)
        _cache.remember(key, answer)
    return answer


def cudnn_is_faster(shape: FilterShape, device: torch.device) -> bool:
    """Whether this class of layer should go to cuDNN. Never on a card that we have measured."""
    if card(device.index).capability in TESTED_CAPABILITIES:
        return False
    ours = replace(shape, skip_channels=0)
    theirs = replace(ours, backend="cudnn", frames=1, half_accumulate=False)
    return _is_faster(theirs, ours, _CUDNN_MARGIN, device.index)


def half_accumulate_pays(device: torch.device) -> bool:
    """Whether the mma.sync kernels gain from fp16 sums on this card, or are forced to use them."""
    if os.environ.get("HALO_FORCE_FP16_ACCUMULATE", "") not in ("", "0"):
        return True
    full = FilterShape("mma", 256, 256, (3, 3, 3), torch.float16, frames=4)
    return _is_faster(replace(full, half_accumulate=True), full, _HALF_MARGIN, device.index)
