"""Overlapping tiles and chunks that define a decoder's picture, and the cross-fades between them.

Every cross-fade is linear, so the picture is a weighted sum of the tiles, in any order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels_native.util import ceil_div
from ..ir import Size


def tile_starts(length: int, side: int, overlap: int) -> tuple[int, ...]:
    """The fewest tiles that overlap enough, with the slack dealt out from the first seam on."""
    if length <= side:
        return (0,)
    seams = ceil_div(length - side, side - overlap)
    each, extra = divmod(side + seams * (side - overlap) - length, seams)
    return tuple(n * (side - overlap - each) - min(n, extra) for n in range(seams + 1))


class Tiles(NamedTuple):
    """How any latent is cut. Lengths are in its cells and frames, unless they say otherwise."""

    side: int
    overlap: int
    #: The pixels along a cell's side, and the picture's frames for each of the latent's.
    patch: int
    rate: int
    #: A chunk is ``stride`` frames, and then ``lookahead`` of the next chunk's.
    stride: int
    lookahead: int
    #: The picture's frames that are dropped at the start of each of those two parts.
    dropped: int
    #: Whether a tile fades in from its neighbours as they were decoded, or as already blended.
    fades_from_raw: bool = False
    #: A still is decoded as this many copies, and is this frame of the result.
    still_copies: int = 1
    still_frame: int = 0

    def cut(self, size: Size) -> Cut:
        rows, columns = (tile_starts(n, self.side, self.overlap) for n in size[1:])
        sides = min(self.side, size.height), min(self.side, size.width)
        frames = size.frames * self.rate - self.dropped * ceil_div(size.frames, self.stride)
        if size.frames == 1:
            length, frames = self.still_copies, 1
            body, tail = range(self.still_frame, self.still_frame + 1), range(0)
        else:
            length, split = self.stride + self.lookahead, self.stride * self.rate
            body, tail = range(self.dropped, split), range(split + self.dropped, length * self.rate)
        chunks = max(ceil_div(size.frames - self.lookahead, self.stride), 1)
        picture = Size(frames, size.height * self.patch, size.width * self.patch)
        return Cut(self, size, picture, Size(length, *sides), chunks, rows, columns, body, tail)


class Place(NamedTuple):
    chunk: int
    row: int
    column: int


class Cut(NamedTuple):
    """The tiles of one size of latent."""

    tiles: Tiles
    latent: Size
    picture: Size
    tile: Size
    chunks: int
    #: The cells at which tiles start.
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    #: Of a tile's decoded frames: those that it gives, and those that fade into the next chunk's.
    body: range
    tail: range

    @property
    def tiles_in_a_chunk(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def canvas(self) -> Size:
        return self.picture._replace(frames=len(self.body) + len(self.tail))

    def places(self) -> Iterator[Place]:
        counts = self.chunks, len(self.rows), len(self.columns)
        return map(Place._make, itertools.product(*map(range, counts)))

    def frames_of(self, chunk: int) -> range:
        """The latent's own. A chunk that is longer repeats the last."""
        first = chunk * self.tiles.stride
        return range(first, min(first + self.tile.frames, self.latent.frames))

    def cells(self, place: Place, chunk: Tensor) -> Tensor:
        """A tile, out of its chunk's ``frames_of``. Both are ``[T, H, W, C]``."""
        top, left = self.rows[place.row], self.columns[place.column]
        cells = chunk[:, top : top + self.tile.height, left : left + self.tile.width]
        missing = self.tile.frames - len(cells)
        return torch.cat((cells, *[cells[-1:]] * missing)) if missing else cells


def _axis_weights(starts: tuple[int, ...], side: int, patch: int, from_raw: bool) -> Tensor:
    """``[tiles, 3, pixels of a tile]``: a tile's weight up to where the next one starts; its weight
    after that; and 1 or 0 for which of the two a pixel is in."""
    # In cells.
    pixels = torch.arange((starts[-1] + side) * patch, device="cpu") / patch
    fades = [torch.ones_like(pixels)]
    for before, start in itertools.pairwise(starts):
        fades.append(((pixels - start) / (before + side - start)).clamp(0, 1))
    stops, weights = (*starts[1:], torch.inf, torch.inf), []
    for index, start in enumerate(starts):
        is_own = (pixels < stops[index]).float()
        later = 1 - is_own
        for fade in fades[index + 1 : index + 2 if from_raw else None]:
            later = later * (1 - fade)
        later = later * ((pixels < stops[index + 1]) if from_raw else fades[index])
        three = torch.stack((is_own * fades[index], later, is_own))
        weights.append(three[:, start * patch : (start + side) * patch])
    return torch.stack(weights)


class Mosaic:
    """Sums tiles, which come in the order of ``Cut.places``, into one chunk's frames at a time."""

    def __init__(self, cut: Cut, canvas: Tensor) -> None:
        self._cut, self._canvas, tiles = cut, canvas, cut.tiles
        self._down, self._across = (
            _axis_weights(starts, side, tiles.patch, tiles.fades_from_raw).to(canvas.device)
            for starts, side in zip((cut.rows, cut.columns), cut.tile[1:], strict=True)
        )
        fade = torch.arange(len(cut.tail), device=canvas.device) / max(len(cut.tail), 1)
        self._fade = fade.view(-1, 1, 1, 1)

    def add(self, place: Place, tile: Tensor) -> tuple[range, Tensor] | None:
        """Takes ``[T, H, W, C]``, and may write to it. A chunk's last tile gives frames of the
        picture, which are valid until the next call."""
        cut, canvas = self._cut, self._canvas
        body, tail = (tile[frames.start : frames.stop] for frames in (cut.body, cut.tail))
        faded = len(tail) if place.chunk else 0
        if place.row == place.column == 0:
            torch.mul(canvas[len(body) :][:faded], 1 - self._fade[:faded], out=canvas[:faded])
            canvas[faded:].zero_()
        body[:faded].mul_(self._fade[:faded])

        top, left = (cut.tiles.patch * n for n in (cut.rows[place.row], cut.columns[place.column]))
        under = canvas[:, top : top + tile.shape[1], left : left + tile.shape[2]]
        weights = self._weights(place)
        under[: len(body)].addcmul_(body, weights)
        under[len(body) :].addcmul_(tail, weights)

        if (place.row + 1, place.column + 1) != (len(cut.rows), len(cut.columns)):
            return None
        first = place.chunk * len(body)
        stop = cut.picture.frames if place.chunk + 1 == cut.chunks else first + len(body)
        return range(first, stop), canvas[: stop - first]

    def _weights(self, place: Place) -> Tensor:
        own, below, is_own_row = self._down[place.row]
        across, right, _ = self._across[place.column]
        # The tile to the right fades in from this one before any fade from above, or after it.
        down = own + below
        beside = is_own_row if self._cut.tiles.fades_from_raw else down
        return (torch.outer(down, across) + torch.outer(beside, right)).unsqueeze(-1)
