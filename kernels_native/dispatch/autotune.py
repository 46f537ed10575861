"""Timings taken on the user's own card, where the project has none: once, and then remembered.

``room`` is the VRAM that a timing may take, in bytes. A question whose answer is not yet known and
whose timing needs more gives None, so ``room=0`` only asks what is known. A timing that runs out
of memory raises, and is taken again the next time.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import overload

import torch

from .. import settings
from ..catalog import CONV_TILE_COLUMNS
from ..conv import (
    CONVOLUTION,
    ConvConfig,
    ConvJob,
    ConvProblem,
    Filter,
    FilterShape,
    FilterValues,
    TorchConv,
)
from ..norm import NORM, NormJob, NormShape
from ..runtime import disk_cache, index_of, loader, usable_card
from ..util import ceil_div
from .selection import select
from .selftest import TESTED_CAPABILITIES

#: The layer that ``fp16_accumulate_pays`` times.
FP16_ACCUMULATE_SHAPE = FilterShape(256, 256, (3, 3, 3), torch.float16, winograd_m=4)

_FRAMES = 4
#: Whole tiles of both 16 and 24 rows.
_ROWS = 48
_TILE_ROWS, _TILE_CHANNELS = 24, 32
_LEAST_WAVES = 2
_LEAST_FILL = 0.9
_REPEATS = 3
#: The allocator rounds requests up, and reserves them in segments of up to 20 MiB.
_ALLOCATOR_SLACK = 40 << 20
# cuDNN has to win clearly: in a whole decode it also costs a copy and memory that are not timed.
_CUDNN_MARGIN = 0.9
_FP16_MARGIN = 0.85

_Question = tuple[object, ...]
_answers: dict[_Question, bool] = {}
#: Timed while cuDNN was refused a workspace. torch keeps the slower algorithm that it then took
#: until the process exits, so no later answer to these is stored.
_starved: set[_Question] = set()
#: Two timings at once would share a card, or the CPU that launches their kernels.
_timing = threading.Lock()


def _width(shape: FilterShape, index: int) -> int:
    """The narrowest frame that fills the card for a few waves of thread blocks. A last wave that
    is mostly idle would count against our kernel, as it does not on a real frame."""
    blocks = _ROWS // _TILE_ROWS * ceil_div(shape.out_channels, _TILE_CHANNELS)
    for columns in itertools.count(1):
        waves = columns * blocks / usable_card(index).multiprocessors
        if waves >= _LEAST_FILL * max(math.ceil(waves), _LEAST_WAVES):
            break
    return columns * CONV_TILE_COLUMNS


def _sizes(shape: FilterShape, index: int) -> tuple[tuple[int, ...], ...]:
    """Those of a timing's weight, inputs and outputs."""
    width = _width(shape, index)
    inputs = _FRAMES + shape.kernel[0] - 1
    if shape.winograd_m > 1:
        inputs = _FRAMES // shape.winograd_m * shape.input_tile
    return (
        (shape.out_channels, shape.in_channels, *shape.kernel),
        (inputs, _ROWS * shape.stride[0], width * shape.stride[1], shape.in_channels),
        (_FRAMES, _ROWS, width, shape.out_channels),
    )


def _contenders(shape: FilterShape, device: torch.device) -> tuple[ConvConfig, ConvConfig]:
    """A layer on cuDNN, and on our kernel."""
    shape = replace(shape, skip_channels=0)
    cudnn = TorchConv(replace(shape, winograd_m=1, fp16_accumulate=False))
    return cudnn, select(device).convolution(shape)


def timing_bytes(shape: FilterShape, device: torch.device) -> int:
    """The most VRAM that timing this class of layer takes. All of it is free again afterwards."""

    def needs(config: ConvConfig) -> int:
        sizes = _sizes(config.shape, index_of(device))
        tensors = sum(map(math.prod, sizes)) * config.shape.dtype.itemsize
        transient = config.transient_bytes(_FRAMES, sizes[1][1:], sizes[2][1:])
        return tensors + config.packed_bytes + transient

    return max(map(needs, _contenders(shape, device))) + _ALLOCATOR_SLACK


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    with torch.cuda.device(device):
        # Nothing waits between runs, so the time that Python takes to launch one is hidden.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
        for mark in marks:
            work()
            mark.record()
        marks[-1].synchronize()
    return float(min(a.elapsed_time(b) for a, b in itertools.pairwise(marks))) / 1000


def _seconds(config: ConvConfig, device: torch.device) -> float:
    """One step of a layer with its norm pass."""
    shape, norms = config.shape, select(device).select(NORM).kernels
    generator = torch.Generator(device).manual_seed(0)
    weight, clip, out = (
        torch.randn(size, generator=generator, device=device, dtype=shape.dtype)
        for size in _sizes(shape, device.index)
    )
    packed = Filter(config, weight.new_empty(config.packed_bytes, dtype=torch.uint8))
    with torch.cuda.device(device):
        config.pack(FilterValues(weight.div_(64)), packed.data)
    inputs, outputs = clip.unbind(), out.unbind()
    pitch = 1 if shape.winograd_m == 1 else shape.input_tile
    jobs = [
        ConvJob(
            packed,
            inputs[group * pitch : group * pitch + shape.input_tile],
            outputs[group * shape.winograd_m : (group + 1) * shape.winograd_m],
            (shape.kernel[1] // 2, shape.kernel[2] // 2),
        )
        for group in range(_FRAMES // shape.winograd_m)
    ]

    def step() -> None:
        norm = NormShape("rms", silu=True, eps=1e-6)
        norms.normalise(NormJob(norm, inputs, inputs, winograd_m=shape.winograd_m))
        config.convolve(jobs)

    return best_seconds(step, device)


def _refusals(device: torch.device) -> int:
    """How often torch's allocator has run out, whether or not the error reached Python."""
    return int(torch.cuda.memory_stats(device).get("num_ooms", 0))


def _key(challenger: ConvConfig, holder: ConvConfig, index: int) -> str:
    backend = select(torch.device("cuda", index))
    ours = backend.select(CONVOLUTION, ConvProblem(holder.shape)), backend.select(NORM)
    names = [name for each in ours for name in each.kernels.variants]
    cudnn = None
    with contextlib.suppress(RuntimeError):  # raised when it is not the one torch was built with
        cudnn = torch.backends.cudnn.version()
    rival = f"cuDNN {cudnn} {_cudnn_switches()}"
    return f"faster/{loader.identity(names, index)}/{rival}/{challenger!r}/{holder!r}"


def _cudnn_switches() -> tuple[object, ...]:
    return torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark


def _is_faster(
    challenger: ConvConfig, holder: ConvConfig, margin: float, index: int, room: int | None
) -> bool | None:
    question = (challenger, holder, index, settings.compile_route(), _cudnn_switches())
    if question in _answers:
        return _answers[question]
    key, device = _key(challenger, holder, index), torch.device("cuda", index)
    with disk_cache.lock(key):
        if question in _answers:
            return _answers[question]
        if not isinstance(answer := disk_cache.recall(key), bool):
            if room is not None and timing_bytes(holder.shape, device) > room:
                return None
            with _timing:
                refusals = _refusals(device)
                answer = _seconds(challenger, device) < margin * _seconds(holder, device)
            if _refusals(device) != refusals:
                _starved.add(question)
                return answer
            if question not in _starved:
                disk_cache.remember(key, answer)
        return _answers.setdefault(question, answer)


def cudnn_is_faster(
    shape: FilterShape, device: torch.device, *, room: int | None = None
) -> bool | None:
    """Whether this class of layer should go to cuDNN. Never on a card that we have measured."""
    if usable_card(index_of(device)).capability in TESTED_CAPABILITIES:
        return False
    cudnn, ours = _contenders(shape, device)
    return ours.is_native and _is_faster(cudnn, ours, _CUDNN_MARGIN, index_of(device), room)


@overload
def fp16_accumulate_pays(device: torch.device) -> bool: ...
@overload
def fp16_accumulate_pays(device: torch.device, *, room: int | None) -> bool | None: ...
def fp16_accumulate_pays(device: torch.device, *, room: int | None = None) -> bool | None:
    """Whether the card's convolutions can sum in fp16, and gain from it or are forced to."""
    backend, shape = select(device), FP16_ACCUMULATE_SHAPE
    if not backend.select(CONVOLUTION).kernels.has_fp16_accumulate:
        return False
    if settings.force_fp16_accumulate():
        return True
    fp16, fp32 = map(backend.convolution, (replace(shape, fp16_accumulate=True), shape))
    can_time = fp16.is_native and fp32.is_native
    return can_time and _is_faster(fp16, fp32, _FP16_MARGIN, index_of(device), room)
