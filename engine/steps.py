"""The steps of a schedule, over buffers that have a size but no place yet."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..kernels_native._frames import Border, FilterShape, round_up
from .filters import Recipe
from .program import Conv, Norm, Pool

ALIGNMENT = 256


class Buffer:
    """A band of one frame, a packed filter, or statistics. Compared by identity."""

    __slots__ = ("bytes", "dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.bytes = round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)


class View(NamedTuple):
    buffer: Buffer
    #: Start, stop and step along the leading axes; empty for the whole buffer.
    slices: tuple[tuple[int, int, int], ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(len(range(*cut)) for cut in self.slices), *self.buffer.shape[len(self.slices) :])


Views = Sequence["View | None"]


class Pack(NamedTuple):
    conv: Conv
    recipe: Recipe
    shape: FilterShape
    outputs: Sequence[View]


class Load(NamedTuple):
    clip: int
    frames: range
    rows: range
    outputs: Sequence[View]


class Copy(NamedTuple):
    inputs: Sequence[View]
    outputs: Sequence[View]


class Accumulate(NamedTuple):
    inputs: Sequence[View]
    outputs: Sequence[View]


class Finish(NamedTuple):
    norm: Norm
    frame_values: int
    inputs: Sequence[View]
    outputs: Sequence[View]


class Merge(NamedTuple):
    """Several frames' statistics into one."""

    inputs: Sequence[View]
    outputs: Sequence[View]


class Normalise(NamedTuple):
    norm: Norm
    frames: int
    inputs: Views
    stats: Views
    outputs: Views
    #: The outputs should follow one another, for a library that wants one tensor.
    together: bool
    padding: tuple[int, int] = (0, 0)
    border: Border = "zero"


class Rescale(NamedTuple):
    """Scales and shifts each output, in place, by its input's coarser pixels."""

    inputs: Sequence[View]
    outputs: Sequence[View]
    top: int


class Average(NamedTuple):
    pool: Pool
    inputs: Sequence[Views]
    residuals: Views
    outputs: Sequence[View]


class Job(NamedTuple):
    shape: FilterShape
    filter: View
    inputs: Views
    outputs: Views
    padding: tuple[int, int]
    residuals: Views
    skips: Views
    partials: Views
    edge: tuple[int, int] = (-1, -1)


class Convolve(NamedTuple):
    jobs: Sequence[Job]


class Attend(NamedTuple):
    inputs: Sequence[View]
    outputs: Sequence[View]
    #: Each input's keys and values: itself, or a whole clip's frames, with it among them.
    contexts: Sequence[View]


class Emit(NamedTuple):
    clip: int
    frames: range
    rows: range
    inputs: Sequence[Views]


_Statistics = Accumulate | Finish | Merge
Step = Pack | Load | Copy | _Statistics | Normalise | Rescale | Average | Convolve | Attend | Emit


def _buffers(*groups: Iterable[View | None]) -> list[Buffer]:
    return [view.buffer for views in groups for view in views if view is not None]


def reads(step: Step) -> list[Buffer]:
    if isinstance(step, Convolve):
        return [b for j in step.jobs for b in _buffers([j.filter], j.inputs, j.residuals, j.skips)]
    if isinstance(step, Normalise):
        return _buffers(step.inputs, step.stats)
    if isinstance(step, Emit):
        return _buffers(*step.inputs)
    if isinstance(step, Average):
        return _buffers(*step.inputs, step.residuals)
    if isinstance(step, Rescale):
        return _buffers(step.inputs, step.outputs)
    return [] if isinstance(step, Pack | Load) else _buffers(step.inputs)


def writes(step: Step) -> list[Buffer]:
    if isinstance(step, Convolve):
        return [b for job in step.jobs for b in _buffers(job.outputs, job.partials)]
    return [] if isinstance(step, Emit) else _buffers(step.outputs)


def overwritable(step: Step) -> list[tuple[Buffer, Buffer]]:
    """Pairs (output, input) that may share a place, if this is the input's last use."""
    pairs: list[tuple[View | None, View | None]] = []
    if isinstance(step, Convolve):
        pairs = [
            pair for job in step.jobs for pair in zip(job.outputs, job.residuals, strict=False)
        ]
    elif isinstance(step, Normalise) and not step.together:
        pairs = list(zip(step.outputs, step.inputs, strict=True))
    used = reads(step) if pairs else []
    return [
        (new.buffer, old.buffer)
        for new, old in pairs
        if new and old and not new.slices and not old.slices
        if (new.buffer.shape, new.buffer.bytes) == (old.buffer.shape, old.buffer.bytes)
        if used.count(old.buffer) == 1
    ]
