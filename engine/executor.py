"""Carries out a plan: one allocation, then step after step, on the back end it was made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..kernels_native import _backend
from ..kernels_native._frames import ConvJob, EmitJob, Filter, IngestJob, NormJob, ValueMap
from . import steps, torch_steps
from .filters import Weights, derive
from .plan import Plan
from .program import depth
from .spill import Spill
from .steps import Buffer, View, Views
from .transfer import Sink, Source


def execute(
    plan: Plan,
    weights: Weights,
    source: Source,
    sink: Sink,
    values: tuple[ValueMap, ValueMap],
    on_progress: Callable[[float], None],
) -> bool:
    """Returns whether every result was finite. ``on_progress`` may raise to stop the work.

    ``values`` are applied to the input before the program, and to its output after it.
    """
    executor = _Executor(plan, weights, source, sink, values)
    try:
        return executor.run(on_progress)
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
        self.arena = torch.empty(
            plan.placement.arena_bytes, dtype=torch.uint8, device=source.device
        )
        self.not_finite = self.arena.new_zeros(1, dtype=torch.int32)
        self.spill: Spill | None = None
        self.offsets: dict[Buffer, int] = {}
        self.tensors: dict[tuple[object, ...], Tensor] = {}
        self.vectors: dict[tuple[str, int], Tensor | None] = {}

    def run(self, on_progress: Callable[[float], None]) -> bool:
        if self.plan.placement.host_bytes:
            self.spill = Spill(self.plan.placement, self.arena, self.offsets)
        count = len(self.plan.steps)
        for index, step in enumerate(self.plan.steps):
            moves = self.plan.placement.moves[index]
            self.offsets.update(moves.places)
            if self.spill:
                self.spill.before(index, moves)
            _HANDLERS[type(step)](self, step)
            if self.spill:
                self.spill.after(index, moves)
            if isinstance(step, steps.Convolve):
                on_progress(index / count)
        return not self.not_finite.item()

    def close(self) -> None:
        if self.spill:
            self.spill.close()
        vars(self).clear()

    def tensor(self, view: View) -> Tensor:
        buffer, offset = view.buffer, self.offsets[view.buffer]
        key = (offset, buffer.shape, buffer.dtype, view.index)
        if (found := self.tensors.get(key)) is None:
            flat = self.arena[offset : offset + buffer.bytes].view(buffer.dtype)
            shape, strides, start = (
                list(buffer.shape),
                [1] * len(buffer.shape),
                flat.storage_offset(),
            )
            for axis in reversed(range(len(shape) - 1)):
                strides[axis] = strides[axis + 1] * shape[axis + 1]
            for axis, cut in enumerate(view.index):
                start += cut[0] * strides[axis]
                shape[axis], strides[axis] = len(range(*cut)), strides[axis] * cut[2]
            found = self.tensors[key] = flat.as_strided(shape, strides, start)
        return found

    def all(self, views: Sequence[View]) -> list[Tensor]:
        return [self.tensor(view) for view in views]

    def frames(self, views: Views) -> list[Tensor | None]:
        return [view and self.tensor(view) for view in views]

    def vector(self, layer: str | None, which: int) -> Tensor | None:
        """A layer's weight (0) or bias (1), flat and in fp32."""
        if layer is None:
            return None
        if (layer, which) not in self.vectors:
            with self.weights.layer(layer) as pair:
                found = pair[which]
                found = None if found is None else found.flatten().to(torch.float32, copy=True)
            self.vectors[layer, which] = found
        return self.vectors[layer, which]

    def pack(self, step: steps.Pack) -> None:
        with ExitStack() as held:
            filters = derive(step.conv, step.recipe, step.shape, self.weights, held)
            for values, view in zip(filters, step.outputs, strict=True):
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
        torch._foreach_copy_(self.all(step.outputs), self.all(step.inputs))

    def accumulate(self, step: steps.Accumulate) -> None:
        self.backend.accumulate(self.all(step.inputs), self.all(step.outputs))

    def finish(self, step: steps.Finish) -> None:
        partials, stats = self.all(step.inputs), self.all(step.outputs)
        self.backend.finish(step.norm.shape, partials, stats, step.frame_values)

    def merge(self, step: steps.Merge) -> None:
        torch_steps.merge(self.all(step.inputs), self.tensor(step.outputs[0]))

    def rescale(self, step: steps.Rescale) -> None:
        for frame, by in zip(self.all(step.outputs), self.all(step.inputs), strict=True):
            torch_steps.modulate(frame, by, step.top)

    def average(self, step: steps.Average) -> None:
        residuals = self.frames(step.residuals or [None] * len(step.outputs))
        for cell, residual, out in zip(step.inputs, residuals, step.outputs, strict=True):
            torch_steps.pool(step.pool, self.frames(cell), residual, self.tensor(out))

    def normalise(self, step: steps.Normalise) -> None:
        gain, shift = self.vector(step.norm.layer, 0), self.vector(step.norm.layer, 1)
        frames = self.frames(step.inputs), self.frames(step.outputs)
        form = self.frames(step.stats), step.frames, step.padding, step.border
        self.backend.normalise(NormJob(step.norm.shape, *frames, gain, shift, *form))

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
        inputs, outputs = self.all(step.inputs), self.all(step.outputs)
        if step.context:
            torch_steps.attend(inputs[0], self.tensor(step.context), outputs)
            return
        for frame, out in zip(inputs, outputs, strict=True):
            torch_steps.attend(frame, frame, [out])

    def emit(self, step: steps.Emit) -> None:
        output = self.plan.program.output
        bias = self.vector(output.bias_layer, 1)
        bias = None if bias is None else bias[: depth(output)]
        inputs = [self.frames(taps) for taps in step.inputs]
        with self.sink.receive(step.clip, step.frames, step.rows) as out:
            cells = torch_steps.patches(out, output.patch) if output.patch > 1 else None
            deep = out if cells is None else out.new_empty(cells.shape).flatten(3)
            self.backend.emit(
                EmitJob(inputs, deep, output.column_taps, bias, self.output_values, self.not_finite)
            )
            if cells is not None:
                cells.copy_(deep.view(cells.shape))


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
