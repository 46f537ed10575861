"""The self-test's cases for the convolution kernels, and for the packing of their filters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..catalog import CONV_TILES, ConvTile
from ..selftest_case import BF16, FP16, FP32, Case, Trial
from .configs import TiledConv, TorchConv
from .spec import ConvConfig, ConvJob, Filter, FilterShape, FilterValues
from .tiles import MMA_SHARED_LIMIT, takes

#: More than one tile each way, and a whole number of none.
_SIZE = (27, 21)
#: One whole chunk and a part of one.
_DEPTH = 40


class _Form(NamedTuple):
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
    _Form("fp16 with skip and statistics", skip=BF16, residual=FP16, statistics=True, jobs=2),
    _Form("bf16 with skip", (3, 3, 3), BF16, BF16, FP32, skip=FP16, residual=BF16, short=True),
    _Form("2x2 fp16 with edges", (2, 2, 2), FP16, BF16, BF16, padding=(1, 0), bias_rows=4),
    _Form("2x2 bf16 with edges", (1, 2, 2), BF16, FP16, FP32, padding=(0, 1), bias_rows=4),
    _Form("1x1 fp16 without bias", (1, 1, 1), padding=(0, 0), bias_rows=0),
    _Form("1x1 bf16", (3, 1, 1), BF16, BF16, BF16, padding=(0, 0)),
    _Form("3x1 bf16", (1, 3, 1), BF16, BF16, BF16),
    _Form("stride 2 fp16", (1, 3, 3), stride=2, padding=(0, 0)),
    _Form("stride 2 bf16 with statistics", (2, 3, 3), BF16, BF16, BF16, 2, statistics=True),
)
_WINOGRAD = (
    _Form("Winograd with bf16 skip and statistics", skip=BF16, residual=BF16, statistics=True),
    _Form("Winograd, cut short", out=BF16, stored=BF16, skip=FP16, residual=FP16, short=True),
    _Form("Winograd, two jobs", stored=FP32, jobs=2),
    _Form("Winograd, one column", (3, 3, 1), skip=BF16, residual=BF16, statistics=True),
)


def _shapes(tile: ConvTile, form: _Form) -> Iterator[FilterShape]:
    """Filters that may get this tile, ragged in their last one. Some tiles take three rows of
    taps only in one column."""
    for kernel in (form.kernel, (*form.kernel[:2], 1)):
        yield FilterShape(
            _DEPTH,
            2 * tile.channels - 8,
            kernel,
            form.operands,
            (form.stride, form.stride),
            tile.winograd_m,
            _DEPTH if form.skip else 0,
            form.skip or FP16,
            tile.fp16_accumulate,
        )


def _filter(config: ConvConfig, form: _Form, trial: Trial) -> Filter:
    shape, draw = config.shape, partial(trial.random, dtype=form.stored)
    channels, deviation = shape.out_channels, (_DEPTH * math.prod(shape.kernel)) ** -0.5
    values = FilterValues(
        draw(channels, _DEPTH, *shape.kernel, deviation=deviation / shape.winograd_m),
        draw(form.bias_rows, channels).squeeze(0) if form.bias_rows else None,
        draw(channels, _DEPTH, deviation=_DEPTH**-0.5) if form.skip else None,
    )
    # Bytes of 255 are NaN in every dtype that is packed.
    data = torch.full((config.packed_bytes,), 255, dtype=torch.uint8, device=trial.device)
    config.pack(values, data)
    return Filter(config, data)


def _convolve(tile: ConvTile, form: _Form, trial: Trial) -> None:
    shapes = _shapes(tile, form)
    shape = next(s for s in shapes if takes(tile, s, MMA_SHARED_LIMIT))
    config = TiledConv(shape, tile) if trial.native else TorchConv(shape)
    packed, channels = _filter(config, form, trial), shape.out_channels
    frames = form.jobs * shape.winograd_m
    size = [form.stride * extent for extent in _SIZE]
    inputs: list[Tensor | None]
    inputs = [*trial.random(form.jobs * shape.input_tile, *size, _DEPTH, dtype=form.operands)]
    out = trial.output(frames, *_SIZE, channels, dtype=form.out)
    outputs: list[Tensor | None] = [*out]
    if form.short:
        inputs[-1] = None
        if shape.winograd_m > 1:
            outputs[-1] = None

    def added(dtype: torch.dtype | None, depth: int) -> list[Tensor]:
        return [*trial.random(frames, *_SIZE, depth, dtype=dtype)] if dtype else []

    residuals, skips = added(form.residual, channels), added(form.skip, _DEPTH)
    slots = config.stats_slots(*_SIZE) if form.statistics else 0
    partials = trial.poisoned(frames, channels // 4, slots, 2, dtype=FP32)
    jobs = []
    for index in range(form.jobs):
        own = slice(index * shape.winograd_m, (index + 1) * shape.winograd_m)
        jobs.append(
            ConvJob(
                packed,
                inputs[index * shape.input_tile : (index + 1) * shape.input_tile],
                outputs[own],
                (form.padding[0], min(form.padding[1], shape.kernel[2] - 1)),
                residuals[own],
                skips[own],
                [*partials[own]] if slots else (),
                (_SIZE[0] - 1, 0) if form.bias_rows == 4 else (-1, -1),
            )
        )
    config.convolve(jobs)

    if slots:
        trial.outputs += partials.cpu().sum(2).unbind(2)
    elif form.statistics:
        quads = out.float().unflatten(3, (-1, 4))
        trial.outputs += quads.sum((1, 2, 4)), quads.square().sum((1, 2, 4))


def _label(tile: ConvTile, form: _Form) -> str:
    return form.label + f", in {tile.stages} stages" * (tile.stages > 2)


CASES = [
    Case((tile.name, "halo_conv_pack"), _label(tile, form), partial(_convolve, tile, form))
    for tile in CONV_TILES
    for form in (_DIRECT if tile.winograd_m == 1 else _WINOGRAD)
    if any(takes(tile, shape, MMA_SHARED_LIMIT) for shape in _shapes(tile, form))
]
