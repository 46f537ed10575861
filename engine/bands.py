"""Cuts every stage's frames into row bands, so that no row is ever computed twice.

The cuts are skewed: a stage's band ends exactly where its readers' same band needs it to. What a
reader needs from above is the last few rows of the band before, which are carried over into room
at the top of this band's buffer. Stages at the lowest resolution keep their frames whole, because
attention needs them so and they are small.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..kernels_native._frames import ceil_div, round_up
from .program import Conv, Modulate, Pool, Program, Size, Stage


class Bands(NamedTuple):
    #: Band b computes rows ``edges[b]`` to ``edges[b + 1]``.
    edges: list[int]
    #: The first row in band b's buffer. None when all bands write into one whole frame.
    starts: list[int] | None

    def rows(self, band: int) -> range:
        return range(self.edges[band], self.edges[band + 1])


def source_rows(conv: Conv, rows: range) -> range:
    """The rows under a convolution's ``rows``, padding included."""
    if conv.upsample:
        return range(rows.start // 2 - 1, rows.stop // 2 + 1)
    rows = coarser(rows, conv.side)
    step, top = conv.stride[1], conv.padding[0][0]
    return range(rows.start * step - top, (rows.stop - 1) * step - top + conv.kernel[1])


def coarser(rows: range, side: int) -> range:
    return range(rows.start // side, ceil_div(rows.stop, side))


def finer(rows: range, side: int) -> range:
    return range(rows.start * side, rows.stop * side)


def _rows_read(stage: Stage, rows: range) -> list[range]:
    """What ``rows`` of a stage read of each of its sources."""
    if isinstance(stage, Conv):
        return [source_rows(stage, rows), *[coarser(rows, stage.scale)] * 2]
    if isinstance(stage, Pool):
        return [finer(rows, stage.side), rows]
    return [rows, coarser(rows, stage.side)] if isinstance(stage, Modulate) else [rows]


def cut(program: Program, sizes: Sequence[Size], band_rows: int) -> dict[int, Bands]:
    """``band_rows`` is a band's height at the lowest resolution; 0 makes one band."""
    live = program.live
    lowest = min(sizes[index].height for index in live)
    if not 0 < band_rows < lowest:
        return {index: Bands([0, sizes[index].height], None) for index in live}

    def is_whole(index: int) -> bool:
        return sizes[index].height == lowest

    # Skew makes upstream stages' first bands taller, so the last stage's first band is short.
    count = ceil_div(lowest, band_rows) + 1
    wanted: dict[int, list[list[range]]] = {index: [] for index in live}
    found: dict[int, Bands] = {}
    for index in reversed(live):
        stage, height = program.stages[index], sizes[index].height
        if is_whole(index) and all(map(is_whole, program.sources(index))):
            found[index] = Bands([0, height], None)
            continue
        if wanted[index] and not is_whole(index):
            ends = [max(rows[band].stop for rows in wanted[index]) for band in range(count)]
        else:
            scale = round(height / lowest)
            ends = [scale * (band * band_rows + band_rows // 2) for band in range(count)]
        multiple = stage.scale if isinstance(stage, Conv) else 1
        edges = [0]
        for end in ends[:-1]:
            edges.append(min(max(round_up(end, multiple), edges[-1]), height))
        edges.append(height)
        bands = found[index] = Bands(
            edges, None if is_whole(index) else _starts(edges, wanted[index])
        )

        own = [bands.rows(band) for band in range(count)]
        for which, source in enumerate(program.sources(index)):
            wanted[source].append([_rows_read(stage, r)[which] if r else range(0) for r in own])
    return found


def _starts(edges: list[int], wanted: list[list[range]]) -> list[int]:
    starts = edges[:-1]
    for band in reversed(range(len(starts))):
        firsts = [max(rows[band].start, 0) for rows in wanted if rows[band]]
        starts[band] = min(starts[band], *firsts, *starts[band + 1 : band + 2], edges[-1])
    return starts


def repeated_bands(stages: dict[int, Bands]) -> set[int]:
    """The bands that, in every stage, have the shape of the two before and the one after."""
    shapes = [
        [
            (len(bands.rows(band)), edge - start, start == 0, bands.edges[band + 1] == height)
            for band, (edge, start) in enumerate(
                zip(bands.edges[:-1], bands.starts or bands.edges[:-1], strict=True)
            )
        ]
        for bands in stages.values()
        if len(bands.edges) > 2 and (height := bands.edges[-1])
    ]
    by_band = list(zip(*shapes, strict=True))
    return {b for b in range(2, len(by_band) - 1) if len(set(by_band[b - 2 : b + 2])) == 1}
