"""A layer on random data, sized so that a short timing says how it does on a real frame."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..catalog import CONV_TILE_COLUMNS
from ..conv import ConvConfig, ConvJob, Filter, FilterShape, FilterValues, TiledConv
from ..norm import NORM, NormJob, NormShape
from ..runtime import usable_card
from ..util import ceil_div
from .selection import select
from .stopwatch import best_seconds

_FRAMES = 4
_LEAST_ROWS = 48
_LEAST_WAVES = 2
_LEAST_FILL = 0.94
#: The allocator rounds requests up, and reserves them in segments of up to 20 MiB.
_ALLOCATOR_SLACK = 40 << 20


class Frame(NamedTuple):
    height: int
    width: int


def frame_for(configs: Sequence[ConvConfig], device_index: int) -> Frame:
    """The narrowest of whole tiles that fills the card for a few waves of each one's thread blocks.
    A last wave that is mostly idle would count against a kernel, as it does not on a real frame."""
    tiled = [config for config in configs if isinstance(config, TiledConv)]
    height = math.lcm(_LEAST_ROWS, *(config.tile.rows for config in tiled))

    def fills(config: TiledConv, columns: int) -> bool:
        shape, tile = config.shape, config.tile
        blocks = columns * height // tile.rows * ceil_div(shape.out_channels, tile.channels)
        places = usable_card(device_index).multiprocessors * tile.blocks
        waves = _FRAMES // shape.winograd_m * blocks / places
        return waves >= _LEAST_FILL * max(math.ceil(waves), _LEAST_WAVES)

    columns = next(n for n in itertools.count(1) if all(fills(config, n) for config in tiled))
    return Frame(height, columns * CONV_TILE_COLUMNS)


def _sizes(shape: FilterShape, frame: Frame) -> tuple[tuple[int, ...], ...]:
    """Those of the weight, the inputs and the outputs."""
    inputs = _FRAMES + shape.kernel[0] - 1
    if shape.winograd_m > 1:
        inputs = _FRAMES // shape.winograd_m * shape.input_tile
    return (
        (shape.out_channels, shape.in_channels, *shape.kernel),
        (inputs, frame.height * shape.stride[0], frame.width * shape.stride[1], shape.in_channels),
        (_FRAMES, *frame, shape.out_channels),
    )


def bytes_for(configs: Sequence[ConvConfig], device_index: int) -> int:
    """The most VRAM that timing these in turn takes. All of it is free again afterwards."""
    frame = frame_for(configs, device_index)

    def needs(config: ConvConfig) -> int:
        sizes = _sizes(config.shape, frame)
        tensors = sum(map(math.prod, sizes)) * config.shape.dtype.itemsize
        transient = config.transient_bytes(_FRAMES, sizes[1][1:], sizes[2][1:])
        return tensors + config.packed_bytes + transient

    return max(map(needs, configs)) + _ALLOCATOR_SLACK


def seconds(config: ConvConfig, frame: Frame, device: torch.device) -> float:
    """One step of a layer with its norm pass."""
    shape, norms = config.shape, select(device).select(NORM).kernels
    generator = torch.Generator(device).manual_seed(0)
    weight, clip, out = (
        torch.randn(size, generator=generator, device=device, dtype=shape.dtype)
        for size in _sizes(shape, frame)
    )
    packed = Filter(config, weight.new_empty(config.packed_bytes, dtype=torch.uint8))
    with torch.cuda.device(device):
        config.pack(FilterValues(weight.div_(64)), packed.data)
    inputs, outputs = clip.unbind(), out.unbind()
    pitch = 1 if shape.winograd_m == 1 else shape.input_tile
    jobs = [
        ConvJob(
            packed,
            inputs[group * pitch : group * pitch + shape.input_tile],
            outputs[group * shape.winograd_m : (group + 1) * shape.winograd_m],
            (shape.kernel[1] // 2, shape.kernel[2] // 2),
        )
        for group in range(_FRAMES // shape.winograd_m)
    ]

    def step() -> None:
        norm = NormShape("rms", silu=True, eps=1e-6)
        norms.normalise(NormJob(norm, inputs, inputs, winograd_m=shape.winograd_m))
        config.convolve(jobs)

    return best_seconds(step, device)
