"""Carries out a plan: one allocation, then step after step, on the back end it was made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from ..kernels_native import _backend
from ..kernels_native._frames import (
    ConvJob,
    EmitJob,
    Filter,
    IngestJob,
    NormJob,
    ValueMap,
    round_up,
)
from . import steps, torch_steps
from .filters import Weights, borrow, derive
from .pinned import Pinning
from .plan import Plan
from .replay import Replay
from .spill import Spill
from .steps import Buffer, View, Views
from .transfer import Sink, Source
from .vectors import VECTOR_BYTES, Vectors


def execute(
    plan: Plan,
    weights: Weights,
    source: Source,
    sink: Sink,
    values: tuple[ValueMap, ValueMap],
    on_progress: Callable[[float], None],
    pinning: Pinning,
) -> bool:
    """Returns whether every result was finite. ``on_progress`` may raise to stop the work.

    ``values`` are applied to the input before the program, and to its output after it.
    """
    executor = _Executor(plan, weights, source, sink, values)
    try:
        return executor.run(on_progress, pinning)
    finally:
        # A traceback keeps its frames' objects alive, and must not keep the arena.
        executor.close()


class _Executor:
    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        source: Source,
        sink: Sink,
        values: tuple[ValueMap, ValueMap],
    ) -> None:
        self.plan, self.weights, self.source, self.sink = plan, weights, source, sink
        self.backend = plan.target.backend
        (scale, offset, *_), own = values[0], plan.program.input.values
        self.input_values = ValueMap(scale * own.scale, offset * own.scale + own.offset)
        self.output_values = values[1]
        # The norms' vectors follow the buffers, so that a recorded launch points nowhere else.
        size = round_up(plan.placement.arena_bytes, steps.ALIGNMENT) + VECTOR_BYTES
        self.arena = torch.empty(size, dtype=torch.uint8, device=source.device)
        self.typed = cache(self.arena.view)
        self.not_finite = self.arena.new_zeros(1, dtype=torch.int32)
        self.spill: Spill | None = None
        self.replay = Replay(plan, self.arena)
        self.offsets: dict[Buffer, int] = {}
        self.tensors: dict[tuple[object, ...], Tensor] = {}

    def run(self, on_progress: Callable[[float], None], pinning: Pinning) -> bool:
        if (placement := self.plan.placement).host_bytes:
            self.spill = Spill(placement, self.arena, self.offsets, pinning, self.backend.is_native)
        room = self.arena[-VECTOR_BYTES:].view(torch.float32)
        self.vectors = Vectors(self.plan.program, self.weights, room)
        count, replay = len(self.plan.steps), self.replay
        for index, step in enumerate(self.plan.steps):
            moves = self.plan.placement.moves[index]
            self.offsets.update(moves.places)
            if self.spill:
                self.spill.before(index, moves)
            if not replay.play(index):
                with replay.record(index, step):
                    _HANDLERS[type(step)](self, step)
            if self.spill:
                self.spill.after(index, moves)
            if isinstance(step, steps.Convolve):
                on_progress(index / count)
        replay.keep()
        return not self.not_finite.item()

    def close(self) -> None:
        if self.spill:
            self.spill.close()
        vars(self).clear()

    def tensor(self, view: View) -> Tensor:
        buffer, offset = view.buffer, self.offsets[view.buffer]
        key = (offset, buffer.shape, buffer.dtype, view.slices)
        if (found := self.tensors.get(key)) is None:
            sizes, strides, start = _geometry(buffer.shape, view.slices)
            start += offset // buffer.dtype.itemsize
            found = self.tensors[key] = self.typed(buffer.dtype).as_strided(sizes, strides, start)
        return found

    def all(self, views: Sequence[View]) -> list[Tensor]:
        return [self.tensor(view) for view in views]

    def frames(self, views: Views) -> list[Tensor | None]:
        return [view and self.tensor(view) for view in views]

    def pack(self, step: steps.Pack) -> None:
        with ExitStack() as held:
            layers = borrow(step.conv, self.weights, held)
            if self.replay.play_packing(step, layers):
                return
            filters = derive(step.conv, step.recipe, step.shape, layers)
            for values, view in zip(filters, step.outputs, strict=True):
                with self.replay.record_packing(step, layers, values):
                    _backend.pack(step.shape, values, self.tensor(view))

    def load(self, step: steps.Load) -> None:
        taps, height = self.plan.program.input.taps, self.plan.size.height
        rows = range(max(step.rows.start - taps // 2, 0), min(step.rows.stop + taps // 2, height))
        clip = self.source.fetch(step.clip, step.frames, rows)
        if (patch := self.plan.program.input.patch) > 1:
            clip = torch_steps.patches(clip, patch).flatten(3)
        top = step.rows.start - rows.start
        self.backend.ingest(IngestJob(clip, self.all(step.outputs), taps, self.input_values, top))

    def copy(self, step: steps.Copy) -> None:
        self.backend.copy(self.all(step.inputs), self.all(step.outputs))

    def accumulate(self, step: steps.Accumulate) -> None:
        self.backend.accumulate(self.all(step.inputs), self.all(step.outputs))

    def finish(self, step: steps.Finish) -> None:
        partials, stats = self.all(step.inputs), self.all(step.outputs)
        self.backend.finish(step.norm.shape, partials, stats, step.frame_values)

    def merge(self, step: steps.Merge) -> None:
        torch_steps.merge(self.all(step.inputs), self.tensor(step.outputs[0]))

    def rescale(self, step: steps.Rescale) -> None:
        self.backend.modulate(self.all(step.outputs), self.all(step.inputs), step.top)

    def average(self, step: steps.Average) -> None:
        residuals = self.frames(step.residuals or [None] * len(step.outputs))
        for cell, residual, out in zip(step.inputs, residuals, step.outputs, strict=True):
            torch_steps.pool(step.pool, self.frames(cell), residual, self.tensor(out))

    def normalise(self, step: steps.Normalise) -> None:
        gain, shift = self.vectors.affine(step.norm.layer)
        inputs, outputs = self.frames(step.inputs), self.frames(step.outputs)
        form = self.frames(step.stats), step.frames, step.padding, step.border
        self.backend.normalise(NormJob(step.norm.shape, inputs, outputs, gain, shift, *form))

    def convolve(self, step: steps.Convolve) -> None:
        frames = self.frames
        _backend.convolve(
            [
                ConvJob(
                    Filter(job.shape, self.tensor(job.filter)),
                    frames(job.inputs),
                    frames(job.outputs),
                    job.padding,
                    frames(job.residuals),
                    frames(job.skips),
                    frames(job.partials),
                    job.edge,
                )
                for job in step.jobs
            ]
        )

    def attend(self, step: steps.Attend) -> None:
        self.backend.attend(self.all(step.inputs), self.all(step.contexts), self.all(step.outputs))

    def emit(self, step: steps.Emit) -> None:
        output, bias = self.plan.program.output, self.vectors.output_bias
        inputs = [self.frames(taps) for taps in step.inputs]
        with self.sink.receive(step.clip, step.frames, step.rows) as out:
            cells = torch_steps.patches(out, output.patch) if output.patch > 1 else None
            deep = out if cells is None else out.new_empty(cells.shape).flatten(3)
            self.backend.emit(
                EmitJob(inputs, deep, output.column_taps, bias, self.output_values, self.not_finite)
            )
            if cells is not None:
                cells.copy_(deep.view(cells.shape))


@lru_cache(maxsize=4096)
def _geometry(
    shape: tuple[int, ...], index: tuple[tuple[int, int, int], ...]
) -> tuple[list[int], list[int], int]:
    """A view's sizes, strides and first element."""
    sizes, strides, start = list(shape), [1] * len(shape), 0
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    for axis, cut in enumerate(index):
        start += cut[0] * strides[axis]
        sizes[axis], strides[axis] = len(range(*cut)), strides[axis] * cut[2]
    return sizes, strides, start


_HANDLERS: dict[type, Callable[[_Executor, Any], None]] = {
    steps.Pack: _Executor.pack,
    steps.Load: _Executor.load,
    steps.Copy: _Executor.copy,
    steps.Accumulate: _Executor.accumulate,
    steps.Finish: _Executor.finish,
    steps.Merge: _Executor.merge,
    steps.Rescale: _Executor.rescale,
    steps.Average: _Executor.average,
    steps.Normalise: _Executor.normalise,
    steps.Convolve: _Executor.convolve,
    steps.Attend: _Executor.attend,
    steps.Emit: _Executor.emit,
}
