"""Winograd's transforms, F(2,3) and F(4,3), along time or along columns."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

Matrix = tuple[tuple[float, ...], ...]


class Points(NamedTuple):
    """F(4,3) interpolates at 0, ±a, ±b and infinity. F(2,3) always does at 0, ±1 and infinity."""

    a: float
    b: float


#: The least rounding error on white input: in the worst output, 7 times a direct convolution's
#: variance. But each of a tile's outputs is rounded differently, so a flat input gains stripes.
BALANCED = Points(0.7, 1 / 0.7)
#: A flat input is all in the pass at 1, which every output takes whole, so they are all the same
#: bits. On white input the worst output has 31 times a direct convolution's variance.
FLAT = Points(1.0, 2.0)


class Transforms(NamedTuple):
    """``outputs = output @ ((filter @ taps) * (input @ frames))``; the last pass is at infinity."""

    input: Matrix
    filter: Matrix
    output: Matrix


@cache
def transforms(m: int, points: Points) -> Transforms:
    finite = (0.0, points.a, -points.a, points.b, -points.b) if m == 4 else (0.0, 1.0, -1.0)

    def powers(count: int) -> torch.Tensor:
        rows = [[point**j for j in range(count)] for point in finite]
        return torch.tensor([*rows, [0.0] * (count - 1) + [1.0]], dtype=torch.float64, device="cpu")

    mix = torch.linalg.inv(powers(m + 2)).T
    # A transformed value is then never larger than the largest that went in: it cannot overflow.
    gain = mix.abs().sum(1, keepdim=True)
    mix = mix / gain
    if (m, points) == (4, FLAT):
        # Each row is in the ratio of small integers. As sixteenths, a flat input cancels exactly.
        least = mix.abs().where(mix.abs() > 1e-9, 1).amin(1, keepdim=True)
        mix, gain = (mix / least).round() / 16, gain * least * 16
    matrices = (mix, powers(3) * gain, powers(m).T)
    return Transforms(*(tuple(map(tuple, matrix.tolist())) for matrix in matrices))


@cache
def input_transform(m: int, points: Points, present: tuple[bool, ...]) -> Matrix:
    """With zeros in the columns of the frames that are not present."""
    rows = transforms(m, points).input
    return tuple(tuple(x * real for x, real in zip(row, present, strict=True)) for row in rows)
