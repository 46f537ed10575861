"""The self-test's cases for the convolution kernels, and for the packing of their filters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..catalog import CONV_TILES, ConvTile
from ..selftest_case import BF16, FP16, FP32, Case, Trial
from . import launch, packing, reference, tiles
from .packing import packed_layout
from .spec import ConvJob, Filter, FilterShape, FilterValues
from .tiles import choose_tile

#: More than one tile each way, and a whole number of none.
_SIZE = (27, 21)
#: One whole chunk and a part of one.
_DEPTH = 40


class _Layer(NamedTuple):
    label: str
    kernel: tuple[int, int, int] = (3, 3, 3)
    operands: torch.dtype = FP16
    out: torch.dtype = FP16
    #: Of the weights and the bias, before packing.
    stored: torch.dtype = FP16
    stride: int = 1
    padding: tuple[int, int] = (1, 1)
    #: 4 for a bias that differs on an edge row and column.
    bias_rows: int = 1
    skip: torch.dtype | None = None
    residual: torch.dtype | None = None
    statistics: bool = False
    jobs: int = 1
    #: Whether the last input is a frame of zeros, and with Winograd the last output unwanted.
    short: bool = False


_DIRECT = (
    _Layer("fp16 with skip and statistics", skip=BF16, residual=FP16, statistics=True, jobs=2),
    _Layer("bf16 with skip", (3, 3, 3), BF16, BF16, FP32, skip=FP16, residual=BF16, short=True),
    _Layer("2x2 fp16 with edges", (2, 2, 2), FP16, BF16, BF16, padding=(1, 0), bias_rows=4),
    _Layer("2x2 bf16 with edges", (1, 2, 2), BF16, FP16, FP32, padding=(0, 1), bias_rows=4),
    _Layer("1x1 fp16 without bias", (1, 1, 1), padding=(0, 0), bias_rows=0),
    _Layer("1x1 bf16", (3, 1, 1), BF16, BF16, BF16, padding=(0, 0)),
    _Layer("stride 2 fp16", (1, 3, 3), stride=2, padding=(0, 0)),
    _Layer("stride 2 bf16 with statistics", (2, 3, 3), BF16, BF16, BF16, 2, statistics=True),
)
_WINOGRAD = (
    _Layer("Winograd with bf16 skip and statistics", skip=BF16, residual=BF16, statistics=True),
    _Layer("Winograd, cut short", out=BF16, stored=BF16, skip=FP16, residual=FP16, short=True),
    _Layer("Winograd, two jobs", stored=FP32, jobs=2),
)


def _shapes(tile: ConvTile, layer: _Layer) -> Iterator[FilterShape]:
    """Filters that may get this tile, ragged in their last one. The widest tile has the shared
    memory for three rows of taps only in one column."""
    for kernel in (layer.kernel, (*layer.kernel[:2], 1)):
        for count in (2, 3, 1):
            yield FilterShape(
                tile.backend,
                _DEPTH,
                count * tile.channels - 8,
                kernel,
                layer.operands,
                (layer.stride, layer.stride),
                tile.frames,
                _DEPTH if layer.skip else 0,
                layer.skip or FP16,
                tile.half_accumulate,
            )


def _filter(shape: FilterShape, layer: _Layer, trial: Trial) -> Filter:
    draw = partial(trial.random, dtype=layer.stored)
    channels, deviation = shape.out_channels, (_DEPTH * math.prod(shape.kernel)) ** -0.5
    values = FilterValues(
        draw(channels, _DEPTH, *shape.kernel, deviation=deviation / shape.frames),
        draw(layer.bias_rows, channels).squeeze(0) if layer.bias_rows else None,
        draw(channels, _DEPTH, deviation=_DEPTH**-0.5) if layer.skip else None,
    )
    # Bytes of 255 are NaN in every dtype that is packed.
    is_reference = shape.backend == "torch"
    size = reference.packed_bytes(shape) if is_reference else packed_layout(shape).size
    data = torch.full((size,), 255, dtype=torch.uint8, device=trial.device)
    (reference if is_reference else packing).pack(shape, values, data)
    return Filter(shape, data)


def _convolve(tile: ConvTile, layer: _Layer, trial: Trial) -> None:
    shape = next(each for each in _shapes(tile, layer) if choose_tile(each) == tile)
    if not trial.native:
        shape = replace(shape, backend="torch")
    packed, channels = _filter(shape, layer, trial), shape.out_channels
    frames = layer.jobs * shape.frames
    size = [layer.stride * extent for extent in _SIZE]
    inputs: list[Tensor | None]
    inputs = [*trial.random(layer.jobs * shape.slices, *size, _DEPTH, dtype=layer.operands)]
    out = trial.output(frames, *_SIZE, channels, dtype=layer.out)
    outputs: list[Tensor | None] = [*out]
    if layer.short:
        inputs[-1] = None
        if shape.frames > 1:
            outputs[-1] = None

    def added(dtype: torch.dtype | None, depth: int) -> list[Tensor]:
        return [*trial.random(frames, *_SIZE, depth, dtype=dtype)] if dtype else []

    residuals, skips = added(layer.residual, channels), added(layer.skip, _DEPTH)
    slots = tiles.stats_slots(shape, *_SIZE) if layer.statistics and shape.backend != "torch" else 0
    partials = trial.poisoned(frames, channels // 4, slots, 2, dtype=FP32)
    jobs = []
    for index in range(layer.jobs):
        own = slice(index * shape.frames, (index + 1) * shape.frames)
        jobs.append(
            ConvJob(
                packed,
                inputs[index * shape.slices : (index + 1) * shape.slices],
                outputs[own],
                (layer.padding[0], min(layer.padding[1], shape.kernel[2] - 1)),
                residuals[own],
                skips[own],
                [*partials[own]] if slots else (),
                (_SIZE[0] - 1, 0) if layer.bias_rows == 4 else (-1, -1),
            )
        )
    (reference if shape.backend == "torch" else launch).convolve(jobs)

    if slots:
        trial.outputs += partials.cpu().sum(2).unbind(2)
    elif layer.statistics:
        quads = out.float().unflatten(3, (-1, 4))
        trial.outputs += quads.sum((1, 2, 4)), quads.square().sum((1, 2, 4))


CASES = [
    Case((tile.name, "halo_conv_pack"), layer.label, partial(_convolve, tile, layer))
    for tile in CONV_TILES
    for layer in (_DIRECT if tile.frames == 1 else _WINOGRAD)
]
