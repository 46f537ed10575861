"""The self-test's cases for the kernels that ingest, emit and copy frames."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..selftest_case import BF16, FP16, FP32, Case, Trial, dtype_name
from . import launch, reference
from .spec import EmitJob, IngestJob, ValueMap

_SIZE = (11, 90)


def _ingest(source: torch.dtype, dtype: torch.dtype, taps: int, top: int, trial: Trial) -> None:
    clip = trial.random(3, 2, top + _SIZE[0], _SIZE[1], dtype=source).movedim(0, -1)
    out = trial.output(2, *_SIZE, 32 if taps == 3 else 8, dtype=dtype)
    job = IngestJob(clip, out.unbind(), taps, ValueMap(2, -1), top)
    (launch if trial.native else reference).ingest(job)


def _emit(source: torch.dtype, dtype: torch.dtype, taps: int, overflow: bool, trial: Trial) -> None:
    clip = trial.random(taps + 1, *_SIZE, 32, dtype=source)
    frames: list[Tensor | None] = [*clip]
    if taps > 1:
        frames[0] = None
    if overflow:
        clip[-1, 2, 3] = torch.inf
    flag = clip.new_zeros(1, dtype=torch.int32)
    job = EmitJob(
        [frames[:-1], frames[1:]],
        trial.output(3, 2, *_SIZE, dtype=dtype).movedim(0, -1),
        taps,
        trial.random(3, dtype=FP32) if taps > 1 else None,
        ValueMap(0.2, 0.5, 0, 1),
        flag,
    )
    (launch if trial.native else reference).emit(job)
    trial.outputs.append(flag.float())


def _copy(trial: Trial) -> None:
    sizes = [(rows, 90, 24) for rows in (1, 9, 4)]
    inputs = [trial.random(*size) for size in sizes]
    outputs = [trial.output(*size, dense=True) for size in sizes]
    (launch if trial.native else reference).copy(inputs, outputs)


def _label(source: torch.dtype, dtype: torch.dtype, taps: int) -> str:
    return f"{dtype_name(source)} to {dtype_name(dtype)} with {taps}x{taps} taps"


CASES = [
    *(
        Case(("halo_frame_io_ingest",), _label(*form), partial(_ingest, *form, top))
        for form, top in (((FP32, FP16, 3), 0), ((FP16, BF16, 3), 4), ((BF16, FP16, 1), 2))
    ),
    *(
        Case(("halo_frame_io_emit",), _label(*form), partial(_emit, *form, overflow))
        for form, overflow in (
            ((FP16, FP32, 3), False),
            ((BF16, FP16, 3), True),
            ((FP16, BF16, 1), False),
        )
    ),
    Case(("halo_frame_io_copy",), "rows of three sizes", _copy, tolerance=0),
]
