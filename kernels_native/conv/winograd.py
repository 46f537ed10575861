"""Winograd's transforms along time: F(2,3) and F(4,3)."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

Matrix = tuple[tuple[float, ...], ...]

# Rounding errors grow with the spread of the points. On white input, the worst frame's error
# variance is 7 times a direct convolution's with these, and 31 times with the usual 1 and 2.
NEAR, FAR = 0.7, 1 / 0.7

_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, NEAR, -NEAR, FAR, -FAR)}


class Transforms(NamedTuple):
    """``outputs = output @ ((filter @ taps) * (input @ frames))``; the last pass is at infinity."""

    input: Matrix
    filter: Matrix
    output: Matrix


@cache
def transforms(m: int) -> Transforms:
    def powers(count: int) -> torch.Tensor:
        rows = [[point**j for j in range(count)] for point in _POINTS[m]]
        return torch.tensor([*rows, [0.0] * (count - 1) + [1.0]], dtype=torch.float64, device="cpu")

    mix = torch.linalg.inv(powers(m + 2)).T
    # A transformed value is then never larger than the largest that went in: it cannot overflow.
    gain = mix.abs().sum(1, keepdim=True)
    matrices = (mix / gain, powers(3) * gain, powers(m).T)
    return Transforms(*(tuple(map(tuple, matrix.tolist())) for matrix in matrices))


@cache
def input_transform(m: int, present: tuple[bool, ...]) -> Matrix:
    """With zeros in the columns of the frames that are not present."""
    rows = transforms(m).input
    return tuple(tuple(x * real for x, real in zip(row, present, strict=True)) for row in rows)
