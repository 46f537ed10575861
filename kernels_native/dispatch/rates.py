"""What a card does in a second, measured once, so that plans are priced for it."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch

from ..conv import FilterShape
from ..runtime import index_of
from . import stopwatch, trial_layer, tuner
from .selection import select

_LAYER = FilterShape(256, 256, (3, 3, 3), torch.float16, winograd_m=4)
#: A copy's source and destination together outgrow any card's L2.
_COPIED_BYTES = 96 << 20
_SENT_BYTES = 16 << 20
_NEEDED_BYTES = 2 * _COPIED_BYTES


class Rates(NamedTuple):
    #: Of the convolution that runs the plan.
    multiply_adds: float
    #: Read and written, in VRAM.
    memory_bytes: float
    #: Each way between RAM and VRAM.
    bus_bytes: float


def _copy_seconds(device: torch.device) -> float:
    to, source = torch.empty(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
    return stopwatch.best_seconds(partial(to.copy_, source), device)


def _bus_seconds(device: torch.device) -> float:
    source = torch.empty(_SENT_BYTES, dtype=torch.uint8, pin_memory=True)
    to = torch.empty_like(source, device=device)
    return stopwatch.best_seconds(partial(to.copy_, source, non_blocking=True), device)


def measured_rates(device: torch.device, room: int) -> Rates | None:
    """None without our kernels, or if the timing needs more than ``room`` bytes of VRAM or a
    quieter card."""
    config, index = select(device).convolution(_LAYER), index_of(device)
    if not config.is_native:
        return None

    def prepare() -> tuner.Timings | None:
        if max(_NEEDED_BYTES, trial_layer.bytes_for([config], index)) > room:
            return None
        return {
            "convolution": partial(trial_layer.seconds, config, frame, device),
            "copy": partial(_copy_seconds, device),
            "bus": partial(_bus_seconds, device),
        }

    frame = trial_layer.frame_for([config], index)
    if (seconds := tuner.measure(("rates", config), prepare, device)) is None:
        return None
    pixel = _LAYER.input_tile * _LAYER.in_channels * _LAYER.out_channels * 9
    return Rates(
        math.prod(frame) * pixel / seconds["convolution"],
        2 * _COPIED_BYTES / seconds["copy"],
        _SENT_BYTES / seconds["bus"],
    )
