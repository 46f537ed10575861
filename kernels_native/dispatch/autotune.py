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
from ..catalog import CONV_TILE_COLUMNS, VARIANTS
from ..conv import ConvJob, Filter, FilterShape, FilterValues
from ..norm import NormJob, NormShape
from ..runtime import disk_cache, index_of, loader, usable_card
from ..util import ceil_div
from . import backend
from .backend import Backend
from .selftest import TESTED_CAPABILITIES

#: The layer that ``half_accumulate_pays`` times.
HALF_ACCUMULATE_SHAPE = FilterShape("mma", 256, 256, (3, 3, 3), torch.float16, frames=4)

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
_HALF_MARGIN = 0.85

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
    slices = _FRAMES + shape.kernel[0] - 1
    if shape.frames > 1:
        slices = _FRAMES // shape.frames * shape.slices
    return (
        (shape.out_channels, shape.in_channels, *shape.kernel),
        (slices, _ROWS * shape.stride[0], width * shape.stride[1], shape.in_channels),
        (_FRAMES, _ROWS, width, shape.out_channels),
    )


def _contenders(shape: FilterShape) -> tuple[FilterShape, FilterShape]:
    """A layer on cuDNN, and on our kernel."""
    ours = replace(shape, skip_channels=0)
    return replace(ours, backend="cudnn", frames=1, half_accumulate=False), ours


def timing_bytes(shape: FilterShape, device: torch.device) -> int:
    """The most VRAM that timing this class of layer takes. All of it is free again afterwards."""

    def needs(each: FilterShape) -> int:
        sizes = _sizes(each, index_of(device))
        tensors = sum(map(math.prod, sizes)) * each.dtype.itemsize
        transient = backend.transient_bytes(each, _FRAMES, sizes[1][1:], sizes[2][1:])
        return tensors + backend.packed_bytes(each) + transient

    return max(map(needs, _contenders(shape))) + _ALLOCATOR_SLACK


def _best_seconds(work: Callable[[], None], device: torch.device) -> float:
    with torch.cuda.device(device):
        # Nothing waits between runs, so the time that Python takes to launch one is hidden.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
        for mark in marks:
            work()
            mark.record()
        marks[-1].synchronize()
    return float(min(a.elapsed_time(b) for a, b in itertools.pairwise(marks))) / 1000


def _seconds(shape: FilterShape, device: torch.device) -> float:
    """One step of a layer with its norm pass."""
    generator = torch.Generator(device).manual_seed(0)
    weight, clip, out = (
        torch.randn(size, generator=generator, device=device, dtype=shape.dtype)
        for size in _sizes(shape, device.index)
    )
    packed = Filter(shape, weight.new_empty(backend.packed_bytes(shape), dtype=torch.uint8))
    with torch.cuda.device(device):
        backend.pack(shape, FilterValues(weight.div_(64)), packed.data)
    inputs, outputs = clip.unbind(), out.unbind()
    pitch = 1 if shape.frames == 1 else shape.slices
    jobs = [
        ConvJob(
            packed,
            inputs[group * pitch : group * pitch + shape.slices],
            outputs[group * shape.frames : (group + 1) * shape.frames],
            (shape.kernel[1] // 2, shape.kernel[2] // 2),
        )
        for group in range(_FRAMES // shape.frames)
    ]

    def step() -> None:
        norm = NormShape("rms", silu=True, eps=1e-6)
        Backend("cudnn").normalise(NormJob(norm, inputs, inputs, frames=shape.frames))
        backend.convolve(jobs)

    return _best_seconds(step, device)


def _refusals(device: torch.device) -> int:
    """How often torch's allocator has run out, whether or not the error reached Python."""
    return int(torch.cuda.memory_stats(device).get("num_ooms", 0))


def _key(challenger: FilterShape, holder: FilterShape, index: int) -> str:
    families = (f"conv_{holder.backend}", "norm")
    names = [name for name, variant in VARIANTS.items() if variant.family in families]
    cudnn = None
    with contextlib.suppress(RuntimeError):  # raised when it is not the one torch was built with
        cudnn = torch.backends.cudnn.version()
    rival = f"cuDNN {cudnn} {_cudnn_switches()}"
    return f"faster/{loader.identity(names, index)}/{rival}/{challenger}/{holder}"


def _cudnn_switches() -> tuple[object, ...]:
    return torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark


def _is_faster(
    challenger: FilterShape, holder: FilterShape, margin: float, index: int, room: int | None
) -> bool | None:
    question = (challenger, holder, index, settings.compile_route(), _cudnn_switches())
    if question in _answers:
        return _answers[question]
    key, device = _key(challenger, holder, index), torch.device("cuda", index)
    with disk_cache.lock(key):
        if question in _answers:
            return _answers[question]
        if not isinstance(answer := disk_cache.recall(key), bool):
            if room is not None and timing_bytes(holder, device) > room:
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
    return _is_faster(*_contenders(shape), _CUDNN_MARGIN, index_of(device), room)


@overload
def half_accumulate_pays(device: torch.device) -> bool: ...
@overload
def half_accumulate_pays(device: torch.device, *, room: int | None) -> bool | None: ...
def half_accumulate_pays(device: torch.device, *, room: int | None = None) -> bool | None:
    """Whether the mma.sync kernels gain from fp16 sums on this card, or are forced to use them."""
    if settings.force_fp16_accumulate():
        return True
    full = HALF_ACCUMULATE_SHAPE
    half = replace(full, half_accumulate=True)
    return _is_faster(half, full, _HALF_MARGIN, index_of(device), room)
