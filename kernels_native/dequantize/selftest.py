"""The self-test's cases for packed weights: random bytes in every format."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..catalog import dequantize as abi
from ..selftest_case import BF16, FP16, Case, Trial
from ..util import round_up
from . import launch, reference
from .spec import SCALE_TILE, PackedWeight


def _bytes(trial: Trial, *size: int) -> Tensor:
    return trial.random(*size, dtype=torch.float32).view(torch.int32).to(torch.uint8)


def _weight(name: str, rows: int, columns: int, trial: Trial) -> PackedWeight:
    layout = abi.FORMATS[name]
    data = _bytes(trial, rows, columns // layout.block * layout.block_bytes)
    # Without its bit 6, no byte is part of a large fp16 or is a NaN in e4m3.
    if name in abi.GGUF_FORMATS:
        data[:, 1::2] &= 0xBF
        return PackedWeight(name, data)
    if name in abi.BLOCK_SCALED_FORMATS:
        scales = _bytes(trial, round_up(rows, SCALE_TILE[0]), columns // layout.block) % 8 + 118
        return PackedWeight(name, data & 0xFE, scales, trial.random(1, dtype=torch.float32))
    steps = trial.random(rows, columns // 16, dtype=torch.float32, mean=4)
    if name == "w4a8":
        codebook = trial.random(16, dtype=torch.float32, deviation=10)
        return PackedWeight(name, data, steps.to(torch.float8_e4m3fn), codebook=codebook)
    return PackedWeight(name, data, steps if name == "w6a8" else None)


def _case(name: str, dtype: torch.dtype, trial: Trial) -> None:
    rows, columns = 131 if name in abi.BLOCK_SCALED_FORMATS else 7, 512
    weight = _weight(name, rows, columns, trial)
    out = trial.output(rows, columns, dtype=dtype)
    decoded = out.new_zeros(out.shape, dtype=torch.int8) if weight.is_int8 else out
    (launch if trial.native else reference).dequantize(weight, decoded)
    out.copy_(decoded)


CASES = [
    Case((abi.NAME,), name, partial(_case, name, (BF16, FP16)[code % 2]), tolerance=0)
    for name, code in abi.CODES.items()
]
