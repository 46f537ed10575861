"""Which input frames an output frame reads, and the filter that it reads them with.

Taps that fall on zeros are dropped, and taps that fall on the same frame are merged. That one rule
covers a clip's first frames, single images and upsampling in time.
"""

from __future__ import annotations

from typing import NamedTuple

from .axes import origin
from .stages import ChannelMaps, Conv


class Tap(NamedTuple):
    #: Which of the filter's input frames.
    slot: int
    #: Which of the frames that an upsample makes from it.
    phase: int = 0


class Recipe(NamedTuple):
    #: Where each of the layer's time taps falls; None is on zeros.
    taps: tuple[Tap | None, ...]
    #: Which part of the layer's output channels, and which row of its skip's channel maps.
    part: int = 0
    skip_part: int = 0
    #: For a filter of one frame: its column taps take the place of time taps, for Winograd.
    along_columns: bool = False


def whole_recipe(conv: Conv) -> Recipe:
    return Recipe(tuple(Tap(slot) for slot in range(conv.window.kernel[0])))


def recipe_for(conv: Conv, frame: int, source_frames: int) -> tuple[Recipe, list[int]]:
    """The recipe of one output frame, and the input frame in each of its slots."""
    time, part = _mapped_origin(frame, conv.shuffle.time_factor, conv.shuffle.maps)
    skip_part = 0
    if (skip := conv.epilogue.skip) and (maps := skip.maps):
        skip_part = maps.index(maps[_mapped_origin(frame, skip.time_factor, maps)[1]])
    frames: list[int] = []
    taps: list[Tap | None] = []
    for tapped in conv.tapped_frames(time, conv.window.kernel[0], source_frames):
        if tapped is None or (tapped == 0 and conv.time.first_frame == "detach"):
            taps.append(None)
            continue
        upsample = conv.prologue.upsample
        source, phase = (
            _undoubled(tapped) if upsample and upsample.time_factor == 2 else (tapped, 0)
        )
        if source not in frames:
            frames.append(source)
        taps.append(Tap(frames.index(source), phase if upsample and upsample.expansion else 0))
    return Recipe(tuple(taps), part, skip_part), frames


def _mapped_origin(frame: int, factor: int, maps: ChannelMaps) -> tuple[int, int]:
    """As ``origin``, with the phase as a row of ``maps``, whose last row is frame 0's."""
    return (0, len(maps) - 1) if maps and not frame else origin(frame, factor)


def _undoubled(frame: int) -> tuple[int, int]:
    """Frame 0 stays single; every later one became two."""
    return divmod(frame + 1, 2) if frame else (0, 0)


def time_runs(recipe: Recipe) -> dict[Tap, slice]:
    """The time taps that fall on each frame; they are always neighbours."""
    runs: dict[Tap, slice] = {}
    for index, tap in enumerate(recipe.taps):
        if tap is not None:
            runs[tap] = slice(runs[tap].start if tap in runs else index, index + 1)
    return runs
