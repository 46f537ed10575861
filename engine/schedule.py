"""Orders a program's work into steps.

The schedule is pulled from the output: to make a block of frames in one band, first make whatever
it reads. So a temporal halo is never copied: it is two earlier pieces that a later step still
names. A group norm needs its whole frame's statistics, and pulls every band of its source.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..kernels_native._frames import ceil_div, round_up
from . import steps
from .bands import coarser, cut, finer, repeated_bands
from .blocks import Blocks
from .filters import causal_window, origin, recipe_for
from .interrupts import poll
from .lowering import Filters, Lowering
from .program import Attention, Conv, Input, Modulate, Pool, Program, Size, sizes
from .statistics import Statistics
from .steps import Buffer, Step, View, Views
from .target import Target, stored_channels


class Cuts(NamedTuple):
    #: Frames that a stage makes at a time, after the first frame, which it makes alone.
    step: int = 4
    #: A band's rows at the lowest resolution; 0 for whole frames.
    band_rows: int = 0
    #: The frames, at the lowest frame rate, that one band is taken through before the next.
    segment: int = 4


def schedule(program: Program, size: Size, clips: int, target: Target, cuts: Cuts) -> list[Step]:
    filters: Filters = {}
    done: list[Step] = []
    for clip in range(clips):
        done += _Scheduler(program, size, target, cuts, clip, filters).run()
    return done


def outline(program: Program, size: Size, frames: int, target: Target, cuts: Cuts) -> list[Step]:
    """Steps that cannot be run, but that are as large as the largest of ``schedule``'s, and quick
    to make: those of the first ``frames`` input frames, less the bands that repeat others."""
    return _Outliner(program, size, frames, target, cuts).run()


def _present(views: Views) -> list[View]:
    return [view for view in views if view is not None]


class _Piece(NamedTuple):
    buffer: Buffer
    first_row: int

    def view(self, rows: range) -> View:
        start, stop = rows.start - self.first_row, rows.stop - self.first_row
        whole = (start, stop) == (0, self.buffer.shape[0])
        return View(self.buffer, () if whole else ((start, stop, 1),))


class _Scheduler:
    def __init__(
        self,
        program: Program,
        size: Size,
        target: Target,
        cuts: Cuts,
        clip: int,
        filters: Filters,
    ) -> None:
        self.program, self.target, self.cuts, self.clip = program, target, cuts, clip
        self.filters = filters
        self.sizes = sizes(program, size)
        self.bands = cut(program, self.sizes, cuts.band_rows)
        self.steps: list[Step] = []
        self.statistics = Statistics(program, self.sizes, self.bands, target, self.steps)
        self.lowering = Lowering(program, self.sizes, target, filters, self.statistics, self.steps)
        self.blocks = Blocks(program, self.sizes, cuts.step)
        #: Whether a band can go through many frames before the next band starts.
        self.band_major = not self.statistics.norms
        # Keyed by (stage, band), by (stage, frame, band), and by (stage, frame).
        self.made: dict[tuple[int, int], int] = {}
        self.pieces: dict[tuple[int, int, int], _Piece] = {}
        self.carried: dict[tuple[int, int], View] = {}
        #: What each attention over the whole clip reads.
        self.contexts: dict[int, Buffer] = {}

    def run(self) -> list[Step]:
        last = self.program.output.source
        start = 0
        while start < self.sizes[last].frames:
            stop = self._segment_end(last, start)
            self._make_whole_stages(last, stop)
            for band in range(self._band_count(last)):
                for frames in self.blocks.within(last, start, stop):
                    self._emit(frames, band)
            start = stop
        return self.steps

    # Order.

    def _band_count(self, index: int) -> int:
        return len(self.bands[index].edges) - 1

    def _rate(self, index: int) -> int:
        """A stage's frames for each one at the lowest frame rate."""
        slowest = min(self.sizes[other].frames for other in self.bands)
        return max(1, (self.sizes[index].frames - 1) // max(1, slowest - 1))

    def _segment_end(self, index: int, start: int) -> int:
        if self._band_count(index) == 1 or not self.band_major:
            return self.blocks.end(index, start)
        length = round_up(self.cuts.segment * self._rate(index), self.cuts.step)
        return min((start or 1) + length, self.sizes[index].frames)

    def _make_whole_stages(self, last: int, stop: int) -> None:
        """Finishes a segment's whole frames first, so their halos are out of the bands' way."""
        for index in self.bands if self._band_count(last) > 1 and self.band_major else ():
            if self._band_count(index) == 1:
                frame = ceil_div((stop - 1) * self._rate(index), self._rate(last))
                self._need(index, min(frame, self.sizes[index].frames - 1), 0)

    def _need(self, index: int, frame: int, band: int) -> None:
        """Schedules whatever is missing of a stage, up to ``frame``."""
        gathers = self.bands[index].starts is None
        if gathers:
            band = self._band_count(index) - 1
        elif band and self.made.get((index, band - 1), 0) <= frame:
            for earlier in range(band):
                self._need(index, frame, earlier)
        while (start := self.made.get((index, band), 0)) <= frame:
            stop = (self._segment_end if gathers else self.blocks.end)(index, start)
            for each in range(band + 1) if gathers else (band,):
                for frames in self.blocks.within(index, start, stop):
                    self._make(index, frames, each)
                self.made[index, each] = stop

    def _key(self, index: int, frame: int, band: int) -> tuple[int, int, int]:
        return index, frame, 0 if self.bands[index].starts is None else band

    def _read(self, index: int, frames: Sequence[int | None], band: int, rows: range) -> Views:
        self._need(index, max(frame or 0 for frame in frames), band)
        return [
            None if t is None else self.pieces[self._key(index, t, band)].view(rows) for t in frames
        ]

    # Stages.

    def _make(self, index: int, frames: range, band: int) -> None:
        poll()
        stage, bands = self.program.stages[index], self.bands[index]
        if isinstance(stage, Conv) and stage.first_frame != "convolve" and frames[0] == 0:
            return self._pass_through(index, stage, band)
        rows = bands.rows(band)
        held = range(bands.starts[band], rows.stop) if bands.starts else range(bands.edges[-1])
        shape = (len(held), self.sizes[index].width, stored_channels(self.program, index))
        dtype = self.target.stage_dtype(self.program, index)
        keys = [self._key(index, frame, band) for frame in frames]
        pieces = [
            self.pieces.setdefault(key, _Piece(Buffer(shape, dtype), held.start)) for key in keys
        ]

        if isinstance(stage, Input):
            if held:
                views = [piece.view(held) for piece in pieces]
                self.steps.append(steps.Load(self.clip, frames, finer(held, stage.patch), views))
            return None
        outputs = [piece.view(rows) for piece in pieces]
        if rows and isinstance(stage, Attention):
            self._attend(stage, frames, rows, outputs)
        elif rows and isinstance(stage, Pool):
            self._pool(stage, frames, band, rows, outputs)
        elif rows and isinstance(stage, Modulate):
            self._modulate(stage, frames, band, rows, outputs)
        elif rows and isinstance(stage, Conv):
            if stage.norm and stage.source in self.statistics.norms:
                tapped = recipe_for(stage, frames[-1], self.sizes[stage.source].frames)[1]
                self._need_statistics(stage.source, tapped[-1])
            self.lowering.convolve(index, frames, band, rows, outputs, self._read)
        if rows:
            self.statistics.measure(index, frames, band, outputs)
        return self._carry(index, frames, band)

    def _need_statistics(self, index: int, frame: int) -> None:
        self._need(index, self.statistics.sharing(index, frame)[-1], self._band_count(index) - 1)

    def _attend(self, stage: Attention, frames: range, rows: range, outputs: list[View]) -> None:
        source, height = stage.source, len(rows)
        if not stage.whole_clip:
            own = _present(self._read(source, frames, 0, rows))
            self.steps.append(steps.Attend(own, outputs, own))
            return
        if source not in self.contexts:
            total, _, width = self.sizes[source]
            shape = (
                self._clip_frames(source) * height,
                width,
                stored_channels(self.program, source),
            )
            self.contexts[source] = Buffer(shape, self.target.dtype)
            for block in self.blocks.within(source, 0, total):
                inputs = _present(self._read(source, block, 0, rows))
                self.steps.append(steps.Copy(inputs, self._in_context(source, block)))
        whole = [View(self.contexts[source])] * len(frames)
        self.steps.append(steps.Attend(self._in_context(source, frames), outputs, whole))

    def _clip_frames(self, index: int) -> int:
        return self.sizes[index].frames

    def _in_context(self, source: int, frames: range) -> list[View]:
        clip, height = _Piece(self.contexts[source], 0), self.sizes[source].height
        return [clip.view(finer(range(frame, frame + 1), height)) for frame in frames]

    def _pool(
        self, stage: Pool, frames: range, band: int, rows: range, outputs: list[View]
    ) -> None:
        residuals = () if stage.residual is None else self._read(stage.residual, frames, band, rows)
        inputs = []
        for frame in frames:
            length = stage.frames if frame or stage.history else 1
            cell = causal_window(frame * stage.frames, length, stage.history or "zero")
            inputs.append(self._read(stage.source, cell, band, finer(rows, stage.side)))
        self.steps.append(steps.Average(stage, inputs, residuals, outputs))

    def _modulate(
        self, stage: Modulate, frames: range, band: int, rows: range, outputs: list[View]
    ) -> None:
        self._need_statistics(stage.source, frames[-1])
        times = [origin(frame, stage.frames)[0] for frame in frames]
        by = _present(self._read(stage.by, times, band, coarser(rows, stage.side)))
        inputs = self._read(stage.source, frames, band, rows)
        stats = [self.statistics.finished[stage.source, frame] for frame in frames]
        self.steps.append(steps.Normalise(stage.norm, 1, inputs, stats, outputs, together=False))
        self.steps.append(steps.Rescale(by, outputs, rows.start % stage.side))

    def _pass_through(self, index: int, conv: Conv, band: int) -> None:
        """Frame 0 is its source's piece: an alias where the two are cut alike, else a copy."""
        bands, source = self.bands[index], self.bands[conv.source]
        key = self._key(index, 0, band)
        if bands.starts is None and source.starts is None:
            self._need(conv.source, 0, 0)
            self.pieces[key] = self.pieces[conv.source, 0, 0]
            return
        assert bands.starts is not None
        rows, held = bands.rows(band), range(bands.starts[band], bands.edges[band + 1])
        shape = (len(held), self.sizes[index].width, stored_channels(self.program, index))
        piece = self.pieces[key] = _Piece(Buffer(shape, self.target.dtype), held.start)
        if rows:
            inputs = _present(self._read(conv.source, [0], band, rows))
            self.steps.append(steps.Copy(inputs, [piece.view(rows)]))
        self._carry(index, range(1), band)

    def _carry(self, index: int, frames: range, band: int) -> None:
        """Fills the top of each piece from the band before, and keeps its foot for the next."""
        edges, starts = self.bands[index]
        if starts is None:
            return
        above = range(starts[band], edges[band])
        below = range(starts[band + 1], edges[band + 1]) if band + 1 < len(starts) else range(0)
        inputs, outputs = [], []
        for frame in frames if above else ():
            inputs.append(self.carried.pop((index, frame)))
            outputs.append(self.pieces[index, frame, band].view(above))
        if above and below and below.start < above.stop:
            self.steps.append(steps.Copy(inputs, outputs))
            inputs, outputs = [], []
        if below:
            # One buffer for the block, so that it goes to the host and back as one transfer.
            pieces = [self.pieces[index, frame, band] for frame in frames]
            model, count = pieces[0].buffer, len(below)
            kept = _Piece(Buffer((len(frames) * count, *model.shape[1:]), model.dtype), 0)
            for at, (frame, piece) in enumerate(zip(frames, pieces, strict=True)):
                inputs.append(piece.view(below))
                outputs.append(kept.view(range(at * count, (at + 1) * count)))
                self.carried[index, frame] = outputs[-1]
        if inputs:
            self.steps.append(steps.Copy(inputs, outputs))

    def _emit(self, frames: range, band: int) -> None:
        output = self.program.output
        rows = self.bands[output.source].rows(band)
        if rows:
            windows = [causal_window(t, output.time_taps, output.history) for t in frames]
            inputs = [self._read(output.source, window, band, rows) for window in windows]
            self.steps.append(steps.Emit(self.clip, frames, finer(rows, output.patch), inputs))


class _Outliner(_Scheduler):
    def __init__(
        self, program: Program, size: Size, frames: int, target: Target, cuts: Cuts
    ) -> None:
        super().__init__(program, size._replace(frames=frames), target, cuts, 0, {})
        self._clip_sizes, self._repeated = sizes(program, size), repeated_bands(self.bands)

    def _clip_frames(self, index: int) -> int:
        """Attention over the whole clip is the one step that grows with its length."""
        return self._clip_sizes[index].frames

    def _make(self, index: int, frames: range, band: int) -> None:
        if band not in self._repeated:
            super()._make(index, frames, band)

    def _emit(self, frames: range, band: int) -> None:
        if band not in self._repeated:
            super()._emit(frames, band)
