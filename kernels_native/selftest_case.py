"""What a self-test case is, and how its outputs are judged."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
_GUARD_CHANNELS = 8
#: The share of 8-bit codes that may round the other way. Truncation would move half of them.
_CODES_OFF_BY_ONE = 0.05


class Trial:
    """One run of a case, on the kernels or on the reference. Every run draws the same values."""

    def __init__(self, device: torch.device, native: bool) -> None:
        self.device = device
        self.native = native
        #: What is compared afterwards.
        self.outputs: list[Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def random(
        self, *size: int, dtype: torch.dtype = FP16, deviation: float = 1, mean: float = 0
    ) -> Tensor:
        values = torch.empty(size, dtype=FP32, device="cpu")
        return values.normal_(mean, deviation, generator=self._generator).to(dtype).to(self.device)

    def poisoned(self, *size: int, dtype: torch.dtype = FP16) -> Tensor:
        return torch.full(size, torch.nan, dtype=dtype, device=self.device)

    def output(self, *size: int, dtype: torch.dtype = FP16, dense: bool = False) -> Tensor:
        """A view of NaN that is compared afterwards, as is the NaN around it, which must stay."""
        guarded = [*(extent + 1 for extent in size[:-1]), size[-1] + _GUARD_CHANNELS]
        whole = self.poisoned(*((size[0] + 1, *size[1:]) if dense else guarded), dtype=dtype)
        self.outputs.append(whole)
        return whole[tuple(map(slice, size))]


class Case(NamedTuple):
    #: The variants that it launches.
    kernels: tuple[str, ...]
    #: The path through them, for messages.
    label: str
    run: Callable[[Trial], None]
    #: Of a value's size plus its output's root mean square. Two bf16 roundings are within it.
    tolerance: float = 0.02

    def outputs(self, device: torch.device, native: bool) -> list[Tensor]:
        trial = Trial(device, native)
        self.run(trial)
        return [output.cpu() for output in trial.outputs]

    def difference(self, ours: list[Tensor], reference: list[Tensor]) -> str | None:
        """What is wrong with ``ours``, if anything. Integer outputs are 8-bit codes, in order."""
        for got, expected in zip(ours, reference, strict=True):
            if got.is_floating_point():
                problem = _compare_values(got.float(), expected.float(), self.tolerance)
            else:
                problem = _compare_codes(got.int(), expected.int())
            if problem:
                return f"{self.label}: {problem}"
        return None


def _compare_values(got: Tensor, expected: Tensor, tolerance: float) -> str | None:
    guard = expected.isnan()
    if (guard & ~got.isnan()).any():
        return "it wrote outside its output"
    got, expected = got.masked_fill(guard, 0), expected.masked_fill(guard, 0)
    if missing := int((~got.isfinite()).sum()):
        return f"{missing} values are unwritten, NaN or infinite"
    typical = (expected.square().sum() / (~guard).sum()).sqrt()
    error = float(((got - expected).abs() / (expected.abs() + typical).clamp(min=1e-30)).max())
    return None if error <= tolerance else f"a value is off by {error:.2g} of its size"


def _compare_codes(got: Tensor, expected: Tensor) -> str | None:
    steps = (got - expected).abs()
    if steps.max() <= 1 and steps.sum() <= _CODES_OFF_BY_ONE * steps.numel():
        return None
    return f"{int(steps.count_nonzero())} codes are off, by up to {int(steps.max())}"


def dtype_name(dtype: torch.dtype) -> str:
    return {FP16: "fp16", BF16: "bf16", FP32: "fp32"}[dtype]
