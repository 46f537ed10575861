"""The buffers that hold stages' frames. A piece is one band of one frame, under its halo."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ir import Buffer, Copy, Program, Size, Step, Target, View, Views, stored_channels
from .tiling import Bands


class Piece(NamedTuple):
    buffer: Buffer
    first_row: int

    def view(self, rows: range) -> View:
        start, stop = rows.start - self.first_row, rows.stop - self.first_row
        whole = (start, stop) == (0, self.buffer.shape[0])
        return View(self.buffer, () if whole else ((start, stop, 1),))


class Tile(NamedTuple):
    """The unit of scheduling: one band of one run of a stage's frames."""

    stage: int
    frames: range
    band: int
    rows: range


class Pieces:
    def __init__(
        self, program: Program, sizes: Sequence[Size], bands: dict[int, Bands], target: Target
    ) -> None:
        self._bands = bands
        self._rows = {i: (sizes[i].width, stored_channels(program, i)) for i in bands}
        self._dtypes = {index: target.stage_dtype(program, index) for index in bands}
        #: By (stage, frame, band).
        self._pieces: dict[tuple[int, int, int], Piece] = {}
        #: By (stage, frame): the next band's halo.
        self._carried: dict[tuple[int, int], View] = {}

    def add(self, tile: Tile) -> None:
        """Gives a tile buffers, unless its stage is kept whole and an earlier band has."""
        bands = self._bands[tile.stage]
        if not (bands.whole and tile.band):
            held = bands.held(tile.band)
            shape, dtype = (len(held), *self._rows[tile.stage]), self._dtypes[tile.stage]
            for frame in tile.frames:
                self._pieces[tile.stage, frame, tile.band] = Piece(Buffer(shape, dtype), held.start)

    def alias_first_frame(self, index: int, source: int) -> None:
        """For two stages that are kept whole."""
        self._pieces[index, 0, 0] = self._pieces[source, 0, 0]

    def views(self, index: int, frames: Iterable[int], band: int, rows: range) -> list[View]:
        band = 0 if self._bands[index].whole else band
        return [self._pieces[index, frame, band].view(rows) for frame in frames]

    def taps(self, index: int, frames: Iterable[int | None], band: int, rows: range) -> Views:
        """As ``views``, for a window in time, in which None is zeros."""
        band = 0 if self._bands[index].whole else band
        return [None if t is None else self._pieces[index, t, band].view(rows) for t in frames]

    def carry(self, tile: Tile) -> list[Step]:
        """Fills the tile's halo from the band before, and keeps its foot as the next band's."""
        index, frames, band, _ = tile
        above, below = self._bands[index].halo(band), self._bands[index].halo(band + 1)
        copies: list[Step] = []
        inputs, outputs = [], []
        if above:
            inputs = [self._carried.pop((index, frame)) for frame in frames]
            outputs = self.views(index, frames, band, above)
        if above and below and below.start < above.stop:
            # The band is thinner than a halo, so rows that arrive must then be passed on.
            copies.append(Copy(inputs, outputs))
            inputs, outputs = [], []
        if below:
            # One buffer for the run, so that it goes to the host and back as one transfer.
            count = len(below)
            kept = Piece(Buffer((len(frames) * count, *self._rows[index]), self._dtypes[index]), 0)
            inputs += self.views(index, frames, band, below)
            for at, frame in enumerate(frames):
                outputs.append(kept.view(range(at * count, (at + 1) * count)))
                self._carried[index, frame] = outputs[-1]
        return [*copies, Copy(inputs, outputs)] if inputs else copies
