"""The frame-level operations on a chosen back end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..attention import launch as attention_launch
from ..attention import reference as attention_reference
from ..catalog import ATTENTION_KERNELS
from ..conv import ConvJob, FilterShape, FilterValues
from ..conv import launch as conv_launch
from ..conv import packing as conv_packing
from ..conv import reference as conv_reference
from ..conv import tiles as conv_tiles
from ..frame_io import EmitJob, IngestJob
from ..frame_io import launch as frame_io_launch
from ..frame_io import reference as frame_io_reference
from ..norm import NormJob, NormShape
from ..norm import launch as norm_launch
from ..norm import reference as norm_reference
from ..settings import BACKENDS

NAMES = BACKENDS
TENSOR_CORE = NAMES[:2]


def packed_bytes(shape: FilterShape) -> int:
    if shape.backend in TENSOR_CORE:
        return conv_packing.packed_layout(shape).size
    return conv_reference.packed_bytes(shape)


def stats_slots(shape: FilterShape, height: int, width: int) -> int:
    """The partial statistics that a job can leave for each four channels; 0 if it leaves none."""
    return conv_tiles.stats_slots(shape, height, width) if shape.backend in TENSOR_CORE else 0


def transient_bytes(
    shape: FilterShape, jobs: int, inputs: Sequence[int], out: Sequence[int]
) -> int:
    """What a call takes from torch's allocator while it runs, given its frames' sizes."""
    if shape.backend in TENSOR_CORE:
        return 0
    stacked = (jobs + shape.kernel[0]) * math.prod(inputs)
    return (stacked + 2 * jobs * math.prod(out)) * shape.dtype.itemsize


def pack(shape: FilterShape, values: FilterValues, data: Tensor) -> None:
    (conv_packing if shape.backend in TENSOR_CORE else conv_reference).pack(shape, values, data)


def convolve(jobs: Sequence[ConvJob]) -> None:
    native = jobs[0].filter.shape.backend in TENSOR_CORE
    (conv_launch if native else conv_reference).convolve(jobs)


@dataclass(frozen=True)
class Backend:
    name: str
    #: Why no faster back end is in use, when that is a loss the user should hear of.
    reason: str = ""

    @property
    def is_native(self) -> bool:
        return self.name != "torch"

    def normalise(self, job: NormJob) -> None:
        (norm_launch if self.is_native else norm_reference).normalise(job)

    def modulate(self, frames: Sequence[Tensor], by: Sequence[Tensor], top: int) -> None:
        """Scales and shifts frames in place, by the two halves of a coarser pixel's channels.
        ``top`` is how many rows of ``by``'s first one lie above the frames."""
        (norm_launch if self.is_native else norm_reference).modulate(frames, by, top)

    def partial_slots(self, height: int, width: int, channels: int) -> int:
        norms = norm_launch if self.is_native else norm_reference
        return int(norms.partial_slots(height, width, channels))

    def accumulate(self, frames: Sequence[Tensor], partials: Sequence[Tensor]) -> None:
        """Sums each frame, or band of one, into its fp32 ``[units, slots, 2]``."""
        (norm_launch if self.is_native else norm_reference).accumulate(frames, partials)

    def finish(
        self, shape: NormShape, partials: Sequence[Tensor], stats: Sequence[Tensor], values: int
    ) -> None:
        """Turns the contiguous partial sums of frames of ``values`` values into statistics."""
        (norm_launch if self.is_native else norm_reference).finish(shape, partials, stats, values)

    def measure(self, shape: NormShape, frames: Sequence[Tensor], stats: Sequence[Tensor]) -> None:
        units = shape.units(frames[0].shape[2])
        size = (len(frames), units, self.partial_slots(*frames[0].shape), 2)
        partials = stats[0].new_empty(size).unbind()
        self.accumulate(frames, partials)
        self.finish(shape, partials, stats, frames[0].numel())

    def attends(self, channels: int) -> bool:
        """Whether attention at this width is our kernel, rather than torch's."""
        return self.name == "wgmma" and channels in ATTENTION_KERNELS

    def attend(
        self, frames: Sequence[Tensor], contexts: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """Each frame's queries, over its context. A pixel's channels are query, key and value."""
        ours = self.attends(outputs[0].shape[2])
        (attention_launch if ours else attention_reference).attend(frames, contexts, outputs)

    def copy(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Whole rows of contiguous frames, to rows of the same dtype."""
        (frame_io_launch if self.is_native else frame_io_reference).copy(inputs, outputs)

    def ingest(self, job: IngestJob) -> None:
        (frame_io_launch if self.is_native else frame_io_reference).ingest(job)

    def emit(self, job: EmitJob) -> None:
        (frame_io_launch if self.is_native else frame_io_reference).emit(job)
