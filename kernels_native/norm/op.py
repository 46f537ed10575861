"""Norms, as dispatch sees them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..catalog import variants_in
from ..op import Kernels, Op
from . import launch, reference, selftest
from .launch import MAX_CHANNELS, MAX_ROWS
from .spec import NormJob, NormShape


class NormProblem(NamedTuple):
    channels: int
    rows: int
    fp32_output: bool


@dataclass(frozen=True, eq=False)
class NormKernels(Kernels):
    normalise: Callable[[NormJob], None]
    #: Scales and shifts frames in place, by a coarser pixel's channels: the scale, then the shift.
    #: The number is how many rows of the first coarse one lie above the frames.
    modulate: Callable[[Sequence[Tensor], Sequence[Tensor], int], None]
    #: For a frame of this height, width and channels.
    partial_slots: Callable[[int, int, int], int]
    #: Sums each frame, or band of one, into its fp32 ``[units, slots, 2]``.
    accumulate: Callable[[Sequence[Tensor], Sequence[Tensor]], None]
    #: Turns the contiguous partial sums of frames of so many values into statistics.
    finish: Callable[[NormShape, Sequence[Tensor], Sequence[Tensor], int], None]

    def unsupported(self, problem: NormProblem) -> str | None:
        if problem.channels % 8 or problem.channels > MAX_CHANNELS:
            return f"the kernels take up to {MAX_CHANNELS} channels, in multiples of 8"
        if problem.rows > MAX_ROWS:
            return f"the kernels take up to {MAX_ROWS} rows"
        return "the kernels take no fp32 output" if problem.fp32_output else None

    def measure(self, shape: NormShape, frames: Sequence[Tensor], stats: Sequence[Tensor]) -> None:
        units = shape.units(frames[0].shape[2])
        size = (len(frames), units, self.partial_slots(*frames[0].shape), 2)
        partials = stats[0].new_empty(size).unbind()
        self.accumulate(frames, partials)
        self.finish(shape, partials, stats, frames[0].numel())


_NATIVE, _REFERENCE = (
    NormKernels(tier, variants, m.normalise, m.modulate, m.partial_slots, m.accumulate, m.finish)
    for tier, variants, m in (("cudnn", variants_in("norm"), launch), ("torch", (), reference))
)
NORM = Op("norm", (_NATIVE,), _REFERENCE, selftest.CASES)
