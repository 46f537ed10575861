"""Timings taken on the user's own card, where the project has none: once, and then remembered.

``room`` is the VRAM that a timing may take, in bytes. A question whose answer is not yet known
gives None if its timing needs more, or if the card stays busy. So ``room=0`` only asks what is
known. A timing that runs out of memory raises, and is taken again the next time.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import overload

import torch

from .. import settings
from ..conv import (
    CONVOLUTION,
    ConvConfig,
    ConvProblem,
    FilterShape,
    TiledConv,
    TorchConv,
    tiles,
)
from ..norm import NORM
from ..runtime import index_of, loader, usable_card
from . import trial_layer, tuner
from .backend import Backend
from .selection import select
from .selftest import TESTED_CAPABILITIES

#: The layer that ``fp16_accumulate_pays`` times.
FP16_ACCUMULATE_SHAPE = FilterShape(256, 256, (3, 3, 3), torch.float16, winograd_m=4)

# cuDNN has to win clearly: in a whole decode it also costs a copy and memory that are not timed.
_CUDNN_MARGIN = 0.9
_FP16_MARGIN = 0.85
_TILE_MARGIN = 0.97

#: The first is the usual choice, which the others have to beat by a margin.
_Contenders = tuple[ConvConfig, ...]


def _kernels_identity(contenders: _Contenders, index: int) -> str:
    backend = select(torch.device("cuda", index))
    ours = backend.select(CONVOLUTION, ConvProblem(contenders[0].shape)), backend.select(NORM)
    return loader.identity([name for each in ours for name in each.kernels.variants], index)


def _winner(contenders: _Contenders, margin: float, index: int, room: int | None) -> int | None:
    """Returns the fastest contender's place among them."""
    device, cudnn = torch.device("cuda", index), torch.backends.cudnn

    def prepare() -> tuner.Timings | None:
        if room is not None and trial_layer.bytes_for(contenders, index) > room:
            return None
        frame = trial_layer.frame_for(contenders, index)
        return {
            str(place): partial(trial_layer.seconds, each, frame, device)
            for place, each in enumerate(contenders)
        }

    key = contenders, settings.compile_route(), cudnn.enabled, cudnn.benchmark
    version = partial(_kernels_identity, contenders, index)
    seconds = tuner.measure(key, prepare, device, version=version)
    return None if seconds is None else int(tuner.ranked(seconds, margin)[0])


def _is_measured(device: torch.device) -> bool:
    return usable_card(index_of(device)).capability in TESTED_CAPABILITIES


def _tile_contenders(
    backend: Backend, shape: FilterShape, along_rows: bool
) -> tuple[TiledConv, ...]:
    """The layer that stands for this one, in each tile that works on the card."""
    usual, kind = backend.convolution(shape), tiles.timed_as(shape)
    if kind is None or not isinstance(usual, TiledConv) or usual.tile.instruction != "mma":
        return ()
    return tuple(
        TiledConv(kind, tile)
        for tile in tiles.choices("mma", kind, backend.card.shared_bytes)
        if along_rows or not tile.row_winograd
        if backend.select(CONVOLUTION, ConvProblem(kind, tile=tile)).kernels.is_native
    )


def with_timed_tiles(
    backend: Backend,
    shapes: Iterable[FilterShape],
    device: torch.device,
    along_rows: bool = True,
    *,
    room: int | None = None,
) -> Backend | None:
    """The back end, with the card's fastest tiles for these filters. Itself on a card that we have
    measured, where the usual ones are those. ``along_rows`` allows F(2,3) there."""
    if _is_measured(device):
        return backend
    fastest = {}
    for contenders in dict.fromkeys(_tile_contenders(backend, s, along_rows) for s in shapes):
        if len(contenders) > 1:
            if (place := _winner(contenders, _TILE_MARGIN, index_of(device), room)) is None:
                return None
            fastest[contenders[place].shape] = contenders[place].tile
    return backend.with_tiles(fastest)


def _against_cudnn(backend: Backend, shape: FilterShape) -> _Contenders:
    shape = replace(shape, skip_channels=0)
    cudnn = TorchConv(replace(shape, winograd_m=1, fp16_accumulate=False))
    return backend.convolution(shape), cudnn


def cudnn_is_faster(
    shape: FilterShape, device: torch.device, *, room: int | None = None
) -> bool | None:
    """Whether this class of layer should go to cuDNN. Never on a card that we have measured."""
    if _is_measured(device) or not select(device).convolution(shape).is_native:
        return False
    if (backend := with_timed_tiles(select(device), [shape], device, room=room)) is None:
        return None
    place = _winner(_against_cudnn(backend, shape), _CUDNN_MARGIN, index_of(device), room)
    return None if place is None else place == 1


@overload
def fp16_accumulate_pays(device: torch.device) -> bool: ...
@overload
def fp16_accumulate_pays(device: torch.device, *, room: int | None) -> bool | None: ...
def fp16_accumulate_pays(device: torch.device, *, room: int | None = None) -> bool | None:
    """Whether the card's convolutions can sum in fp16, and gain from it or are forced to."""
    usual = select(device)
    if not usual.select(CONVOLUTION).kernels.has_fp16_accumulate:
        return False
    if settings.force_fp16_accumulate():
        return True
    shapes = FP16_ACCUMULATE_SHAPE, replace(FP16_ACCUMULATE_SHAPE, fp16_accumulate=True)
    if not all(usual.convolution(shape).is_native for shape in shapes):
        return False
    place = None
    if backend := with_timed_tiles(usual, shapes, device, room=room):
        place = _winner((*map(backend.convolution, shapes),), _FP16_MARGIN, index_of(device), room)
    return None if place is None and room is not None else place == 1
