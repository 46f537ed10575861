"""Which input frames an output frame reads, and the filter that it reads them with.

Taps that fall on zeros are dropped, and taps that fall on the same frame are merged. That one rule
covers a clip's first frames, single images and upsampling in time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels_native._frames import FilterShape, FilterValues
from .program import Conv, History, Pick, Picks, Upsample


class Weights(Protocol):
    def layer(self, name: str) -> AbstractContextManager[tuple[Tensor, Tensor | None]]:
        """A layer's weight and bias on the device, valid until the context ends."""


#: Weights and biases, by their layer's name.
Layers = Mapping[str, tuple[Tensor, Tensor | None]]


class Tap(NamedTuple):
    #: Which of the filter's input frames.
    slot: int
    #: Which of the frames that an upsample makes from it.
    phase: int = 0


class Recipe(NamedTuple):
    #: Where each of the layer's time taps falls; None is on zeros.
    taps: tuple[Tap | None, ...]
    #: Which part of the layer's output channels, and which row of its skip's picks.
    part: int = 0
    skip_part: int = 0


def causal_window(last: int, length: int, history: History) -> list[int | None]:
    before = 0 if history == "replicate" else None
    return [time if time >= 0 else before for time in range(last - length + 1, last + 1)]


def whole_recipe(conv: Conv) -> Recipe:
    return Recipe(tuple(Tap(slot) for slot in range(conv.kernel[0])))


def window(conv: Conv, time: int, length: int, total: int) -> list[int | None]:
    """The ``length`` frames that end with the last one read at ``time``, of ``total``."""
    frames = causal_window(time * conv.stride[0] + conv.ahead, length, conv.history)
    first = int(bool(time and conv.restart and len(conv.restart.around(0, total)) == 1))
    return [frame if frame is None else min(max(frame, first), total - 1) for frame in frames]


def recipe_for(conv: Conv, frame: int, source_frames: int) -> tuple[Recipe, list[int]]:
    """The recipe of one output frame, and the input frame in each of its slots."""
    time, part = origin(frame, conv.split, conv.picks)
    skip_part = 0
    if conv.skip and (picks := conv.skip.picks):
        skip_part = picks.index(picks[origin(frame, conv.skip.frames, picks)[1]])
    total = 1 + (source_frames - 1) * (conv.upsample.frames if conv.upsample else 1)
    frames: list[int] = []
    taps: list[Tap | None] = []
    for tapped in window(conv, time, conv.kernel[0], total):
        if tapped is None or (tapped == 0 and conv.first_frame == "detach"):
            taps.append(None)
            continue
        upsample = conv.upsample
        source, phase = _undoubled(tapped) if upsample and upsample.frames == 2 else (tapped, 0)
        if source not in frames:
            frames.append(source)
        taps.append(Tap(frames.index(source), phase if upsample and upsample.expansion else 0))
    return Recipe(tuple(taps), part, skip_part), frames


def origin(frame: int, factor: int, picks: Picks = ()) -> tuple[int, int]:
    """The frame that an expansion in time makes ``frame`` from, and which phase of it that is."""
    return (0, len(picks) - 1) if picks and not frame else divmod(frame + factor - 1, factor)


def _undoubled(frame: int) -> tuple[int, int]:
    """Frame 0 stays single; every later one became two."""
    return divmod(frame + 1, 2) if frame else (0, 0)


def borrow(conv: Conv, weights: Weights, held: ExitStack) -> Layers:
    """Every layer that goes into a convolution's filters, until ``held`` closes."""
    others = conv.upsample and conv.upsample.expansion, conv.skip and conv.skip.layer
    names = dict.fromkeys(name for name in (*conv.layers, *others) if name)
    return {name: held.enter_context(weights.layer(name)) for name in names}


def derive(
    conv: Conv, recipe: Recipe, shape: FilterShape, layers: Layers
) -> Iterator[FilterValues]:
    """One filter for each output phase in space."""
    parts = [layers[name] for name in conv.layers]
    weight, bias = parts[0]
    if len(parts) > 1:
        weight = torch.cat([w for w, _ in parts])
        bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in parts])
    weight = weight.reshape(*weight.shape[:2], *(1, 1, 1, *weight.shape[2:])[-3:])

    if conv.arrangement == "unfolded":
        weight = weight.permute(0, 3, 4, 1, 2).flatten(1, 3)[..., None, None]
    elif conv.arrangement == "taps":
        weight, bias = _taps_as_channels(conv, weight), None

    if conv.upsample:
        filters = iter(_fold(conv.upsample, recipe, weight, bias, layers))
    else:
        picks = conv.picks[recipe.part] if conv.picks else (Pick(recipe.part * conv.channels),)
        rows = [slice(start, start + step * conv.channels, step) for start, step, _ in picks]
        filters = (
            FilterValues(_merge_time(weight[own], recipe), None if bias is None else bias[own])
            for own in rows
        )
    for phase, values in enumerate(filters):
        if conv.skip and conv.skip.layer:
            skip, skip_bias = layers[conv.skip.layer]
            if skip_bias is not None and values.bias is not None:
                skip_bias = values.bias.float() + skip_bias
            either = values.bias if skip_bias is None else skip_bias
            values = FilterValues(values.weight, either, skip.flatten(1))
        elif conv.skip:
            pick = conv.skip.picks[recipe.skip_part][phase]
            values = values._replace(skip=_selection(pick, shape, weight))
        yield _padded(values, shape)


def _taps_as_channels(conv: Conv, weight: Tensor) -> Tensor:
    """The outputs become (time tap, column tap, channel), or (time tap, channel)."""
    if conv.kernel[2] == 1:
        weight = weight[: conv.channels // (3 * weight.shape[2])]
        return weight.permute(2, 4, 0, 1, 3).flatten(0, 2)[:, :, None, :, None]
    return weight[: conv.channels // weight.shape[2]].movedim(2, 0).flatten(0, 1)[:, :, None]


def _selection(pick: Pick, shape: FilterShape, like: Tensor) -> Tensor:
    """The 0/1 matrix that makes a choice of channels."""
    outputs = torch.arange(shape.out_channels, device=like.device)
    chosen = (pick.start + outputs * pick.step) // pick.repeat % shape.skip_channels
    return like.new_zeros((len(chosen), shape.skip_channels)).scatter_(1, chosen[:, None], 1)


def _padded(values: FilterValues, shape: FilterShape) -> FilterValues:
    """Zeros for the channels that only fill up a vector."""
    weight, bias, skip = values
    more_out, more_in = shape.out_channels - len(weight), shape.in_channels - weight.shape[1]
    if more_out or more_in:
        weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, more_in, 0, more_out))
        bias = None if bias is None else F.pad(bias, (0, more_out))
    if skip is not None and skip.shape != (shape.out_channels, shape.skip_channels):
        skip = F.pad(skip, (0, shape.skip_channels - skip.shape[1], 0, more_out))
    return FilterValues(weight, bias, skip)


def _time_runs(recipe: Recipe) -> dict[Tap, slice]:
    """The time taps that fall on each frame; they are always neighbours."""
    runs: dict[Tap, slice] = {}
    for index, tap in enumerate(recipe.taps):
        if tap is not None:
            runs[tap] = slice(runs[tap].start if tap in runs else index, index + 1)
    return runs


def _merge_time(weight: Tensor, recipe: Recipe) -> Tensor:
    runs = list(_time_runs(recipe).values())
    if runs[-1].stop - runs[0].start == len(runs):
        return weight[:, :, runs[0].start :]
    merged = weight.new_empty((len(runs), *weight[:, :, 0].shape), dtype=torch.float32)
    for run, out in zip(runs, merged, strict=True):
        torch.sum(weight[:, :, run], 2, dtype=torch.float32, out=out)
    return merged.movedim(0, 2)


@cache
def _fold_tables(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """0/1 matrices from high-resolution taps to (output phase, low-resolution tap).

    The first takes the 3x3 taps. The second takes (tap, phase of the pixel under it). The third
    takes those to (output phase, row of the bias table), leaving out what falls in the padding.
    """
    lands = torch.zeros(2, 2, 3, 2, device="cpu")  # output phase, low tap, high tap, pixel phase
    for phase in range(2):
        for tap in range(3):
            row, pixel = divmod(phase + tap - 1, 2)
            lands[phase, row + 1 - phase, tap, pixel] = 1
    both = torch.einsum("pldu,qmev->pqlmdeuv", lands, lands)
    everywhere = lands.sum(1)
    on_edge = torch.stack((lands[0, 1], lands[1, 0]))
    cases = [(y, x) for x in (everywhere, on_edge) for y in (everywhere, on_edge)]
    bias = torch.stack([torch.einsum("pdu,qev->pqdeuv", y, x) for y, x in cases], dim=2)
    bias[:, :, 1:] -= bias[:, :, :1]
    tables = both.sum((6, 7)).reshape(16, 9), both.reshape(16, 36), bias.reshape(16, 36)
    return tables[0].to(device), tables[1].to(device), tables[2].to(device)


def _fold(
    upsample: Upsample, recipe: Recipe, weight: Tensor, bias: Tensor | None, layers: Layers
) -> list[FilterValues]:
    """The 2x2 filters, for output phases (0, 0), (0, 1), (1, 0) and (1, 1)."""
    repeated, expanded, bias_rows = _fold_tables(weight.device)
    out_channels, channels = weight.shape[:2]
    runs = _time_runs(recipe)
    slots = max(tap.slot for tap in runs) + 1
    biases = None if bias is None else bias.float().expand(4, -1)

    if upsample.expansion is None:
        merged = _merge_time(weight, recipe).float().reshape(-1, 9)
        folded = (repeated @ merged.T).view(4, 2, 2, out_channels, channels, slots)
        folded = folded.permute(0, 3, 4, 5, 1, 2)
    else:
        expansion, shift = layers[upsample.expansion]
        expansion = expansion.reshape(4, upsample.frames, channels, -1)
        total = weight.new_zeros(
            (slots, 16, out_channels * expansion.shape[3]), dtype=torch.float32
        )
        # The expansion's bias passes through the taps, except those that fall in the padding.
        table = total.new_zeros((4, 4, out_channels))
        for tap, run in runs.items():
            taps = weight[:, :, run].sum(2, dtype=torch.float32).permute(2, 3, 0, 1)
            taps = taps.reshape(9, 1, out_channels, channels)
            products = taps @ expansion[:, tap.phase].float()
            total[tap.slot].addmm_(expanded, products.view(36, -1))
            if shift is not None:
                shifts = taps[:, 0] @ shift.view(4, upsample.frames, -1)[:, tap.phase].float().T
                table.view(16, -1).addmm_(bias_rows, shifts.transpose(1, 2).reshape(36, -1))
        if biases is not None:
            table[:, 0] += biases
        folded, biases = (
            total.view(slots, 4, 2, 2, out_channels, -1).permute(1, 4, 5, 0, 2, 3),
            table,
        )
    return [FilterValues(folded[p], None if biases is None else biases[p]) for p in range(4)]


def derive_bytes(conv: Conv, shape: FilterShape) -> int:
    """A bound on the memory that ``derive`` takes from torch, a cast of the layer included."""
    matrix = 4 * shape.in_channels * shape.out_channels
    taps = conv.kernel[0] * conv.kernel[1] * conv.kernel[2] * conv.split
    selections = 8 * shape.out_channels * shape.skip_channels * bool(conv.skip and conv.skip.picks)
    if conv.upsample:
        taps += 16 * shape.kernel[0] + (150 if conv.upsample.expansion else 9)
    elif conv.side > 1:
        # All phases in 16 bits, and the merged taps of two.
        taps = taps * conv.side**2 // 2 + 2 * taps // conv.split
    if conv.history == "replicate":
        # Merged taps in fp32 outgrow the half that a 16-bit cast leaves.
        taps += conv.kernel[1] * conv.kernel[2] // 2 + 1
    return matrix * taps + selections
