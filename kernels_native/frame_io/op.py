"""Ingest, emit and copy, as dispatch sees them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..catalog import variants_in
from ..op import Kernels, Op
from . import launch, reference, selftest
from .spec import EmitJob, IngestJob


@dataclass(frozen=True, eq=False)
class FrameKernels(Kernels):
    ingest: Callable[[IngestJob], None]
    emit: Callable[[EmitJob], None]
    #: Whole rows of contiguous frames, to rows of the same dtype.
    copy: Callable[[Sequence[Tensor], Sequence[Tensor]], None]


FRAME_IO = Op(
    "frame input and output",
    (FrameKernels("cudnn", variants_in("frame_io"), launch.ingest, launch.emit, launch.copy),),
    FrameKernels("torch", (), reference.ingest, reference.emit, reference.copy),
    selftest.CASES,
)
