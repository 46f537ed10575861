"""Turns one band of a convolution stage's frames into pack, norm and convolution steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..kernels_native import _backend
from ..kernels_native._frames import FilterShape, NormShape
from . import steps
from .bands import coarser, source_rows
from .filters import Recipe, origin, recipe_for, whole_recipe, window
from .program import Conv, Norm, Program, Size
from .statistics import Statistics
from .steps import Buffer, Job, Step, View, Views
from .target import Target

#: The filters packed so far, by stage, recipe and Winograd frames: one, or one for each phase.
Filters = dict[tuple[int, Recipe, int], tuple[FilterShape, list[View]]]
#: Schedules and returns a stage's frames: (stage, frames, band, rows).
Read = Callable[[int, Sequence["int | None"], int, range], Views]
#: A convolution's operands: (source frames, Winograd's output frames, how many are wanted).
_Source = Callable[[Sequence["int | None"], int, int], Views]
_ONLY_PAD = Norm(NormShape("none"))


class Lowering:
    def __init__(
        self,
        program: Program,
        sizes: Sequence[Size],
        target: Target,
        filters: Filters,
        statistics: Statistics,
        done: list[Step],
    ) -> None:
        self._sizes, self._filters, self._statistics, self._steps = sizes, filters, statistics, done
        self._layers = {
            index: (conv, target.filter_shape(program, conv))
            for index in program.live
            if isinstance(conv := program.stages[index], Conv)
        }

    def convolve(
        self, index: int, frames: range, band: int, rows: range, outputs: list[View], read: Read
    ) -> None:
        conv, steady = self._layers[index]
        under = source_rows(conv, rows)
        real = range(max(under.start, 0), min(under.stop, self._sizes[conv.source].height))
        # The convolution kernels pad with zeros; any other border is written by the norm pass.
        margins = (real.start - under.start, under.stop - real.stop)
        padding = (margins[0], conv.padding[1][0]) if conv.border == "zero" else (0, 0)
        residuals = () if conv.residual is None else read(conv.residual, frames, band, rows)
        skips: Views = ()
        if conv.skip:
            times = [origin(frame, conv.skip.frames)[0] for frame in frames]
            skips = read(conv.skip.source, times, band, coarser(rows, conv.scale))

        def source(tapped: Sequence[int | None], mixed: int, wanted: int) -> Views:
            views = read(conv.source, tapped, band, real)
            if conv.norm is None and conv.border == "zero":
                return views
            return self._normalise(index, tapped, views, mixed, wanted, margins)

        count = steady.frames if len(frames) > 1 else 1
        work = (self._winograd if count > 1 else self._direct)(index, frames, source)
        jobs = []
        for first, (recipe, inputs) in zip(range(0, len(frames), count), work, strict=True):
            shape, filters = self._packed(index, recipe, count, len(inputs))
            own = slice(first, first + count)
            for phase, packed in enumerate(filters):
                sums = [self._statistics.fused(index, t, band, shape, phase) for t in frames[own]]
                made = [*outputs[own], *[None] * (count - len(sums))]
                job = Job(shape, packed, inputs, made, padding, residuals[own], skips[own], ())
                job = job._replace(partials=sums) if sums[0] else job
                jobs.append(self._in_phase(job, index, rows, phase) if conv.scale > 1 else job)
        self._steps.append(steps.Convolve(jobs))

    def _direct(self, index: int, frames: range, source: _Source) -> list[tuple[Recipe, Views]]:
        conv = self._layers[index][0]
        recipes = [recipe_for(conv, frame, self._sizes[conv.source].frames) for frame in frames]
        read = sorted({frame for _, tapped in recipes for frame in tapped})
        by_frame = dict(zip(read, source(read, 1, len(read)), strict=True))
        return [(recipe, [by_frame[frame] for frame in tapped]) for recipe, tapped in recipes]

    def _winograd(self, index: int, frames: range, source: _Source) -> list[tuple[Recipe, Views]]:
        """A ragged last group is filled with zeros, and has no use for its last pass."""
        conv, shape = self._layers[index]
        work = []
        for first in frames[:: shape.frames]:
            made = min(shape.frames, frames.stop - first)
            missing = shape.frames - made
            total = self._sizes[conv.source].frames
            tapped = window(conv, first + made - 1, shape.slices - missing, total)
            views = source([*tapped, *[None] * missing], shape.frames, shape.slices - bool(missing))
            work.append((whole_recipe(conv), views))
        return work

    def _normalise(
        self,
        index: int,
        tapped: Sequence[int | None],
        views: Views,
        frames: int,
        wanted: int,
        margins: tuple[int, int],
    ) -> Views:
        conv, shape = self._layers[index]
        norm = conv.norm or _ONLY_PAD
        height, width, channels = next(view for view in views if view).shape
        padding = (0, 0)
        if conv.border != "zero":
            height, width = height + sum(margins), width + sum(conv.padding[1])
            padding = (margins[0], conv.padding[1][0])
        outputs = [
            View(Buffer((height, width, channels), shape.dtype)) if n < wanted else None
            for n in range(len(views))
        ]
        stats: Views = ()
        if norm.shape.kind == "group":
            finished = self._statistics.finished
            stats = [None if frame is None else finished[conv.source, frame] for frame in tapped]
        together = shape.backend not in _backend.TENSOR_CORE
        self._steps.append(
            steps.Normalise(norm, frames, views, stats, outputs, together, padding, conv.border)
        )
        return outputs

    def _packed(
        self, index: int, recipe: Recipe, frames: int, slices: int
    ) -> tuple[FilterShape, list[View]]:
        key = (index, recipe, frames)
        if key not in self._filters:
            conv, steady = self._layers[index]
            shape = replace(steady, frames=frames, kernel=(slices - frames + 1, *steady.kernel[1:]))
            size = (_backend.packed_bytes(shape),)
            outputs = [View(Buffer(size, torch.uint8)) for _ in range(conv.scale**2)]
            self._filters[key] = shape, outputs
            self._steps.append(steps.Pack(conv, recipe, shape, outputs))
        return self._filters[key]

    def _in_phase(self, job: Job, index: int, rows: range, phase: int) -> Job:
        """Aims a job at every other row and column of its frame."""
        (y, x), size, out = divmod(phase, 2), self._sizes[index], job.outputs[0]
        upsample = self._layers[index][0].upsample
        assert out is not None
        start = out.slices[0][0] if out.slices else 0
        view = View(out.buffer, ((start + y, start + len(rows), 2), (x, size.width, 2)))
        if upsample is None:
            return job._replace(outputs=[view])
        job = job._replace(outputs=[view], padding=(job.padding[0] - y, job.padding[1] - x))
        if upsample.expansion is None:
            return job
        row = y * (size.height // 2 - 1) - rows.start // 2
        return job._replace(edge=(max(row, -1), x * (size.width // 2 - 1)))
