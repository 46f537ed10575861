"""Sub-pixel convolution: a 2x upsample and a 3x3 convolution, as four 2x2 convolutions.

Along one axis, output pixel ``2i + p`` has *phase* ``p``. Its tap ``d`` (0 to 2) reads upsampled
pixel ``2i + p + d - 1``, which is sub-pixel ``u`` of low-resolution pixel ``i + r``:

    r, u = divmod(p + d - 1, 2)

Phase 0 so reads only pixels ``i - 1`` and ``i``, and phase 1 only ``i`` and ``i + 1``: two low
taps, ``l = r + 1 - p``. If sub-pixel ``u`` of a pixel ``x`` is ``E[u] x + s[u]``, the filter is

    F[p, l] = sum of W[d] E[u], over the (d, u) that land on (p, l)

and the bias gains ``W[d] s[u]`` for each tap inside the frame. A nearest-neighbour upsample has
``E = 1`` and ``s = 0``. In two dimensions, (q, m, e, v) are the columns' (p, l, d, u).
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels_native.conv import FilterValues
from ..ir import Recipe, time_runs


class _Sums(NamedTuple):
    """The sums above, as matrices of 0, 1 and -1."""

    #: ``[(p, q, l, m), (d, e)]``, for when every sub-pixel is the same.
    repeated: Tensor
    #: ``[(p, q, l, m), (d, e, u, v)]``.
    expanded: Tensor
    #: ``[(p, q, case), (d, e, u, v)]``. Case 0 is the bias inside the frame; the others are what is
    #: added to it on the edge row, on the edge column, and in the corner.
    bias: Tensor


@cache
def _sums(device: torch.device) -> _Sums:
    lands = torch.zeros(2, 2, 3, 2, device="cpu")  # [p, l, d, u]
    for p in range(2):
        for d in range(3):
            r, u = divmod(p + d - 1, 2)
            lands[p, r + 1 - p, d, u] = 1
    lands_2d = torch.einsum("pldu,qmev->pqlmdeuv", lands, lands)
    # On the frame's edge, low tap 0 of phase 0 and low tap 1 of phase 1 fall in the padding.
    inside, on_edge = lands.sum(1), torch.stack((lands[0, 1], lands[1, 0]))
    cases = [(rows, columns) for columns in (inside, on_edge) for rows in (inside, on_edge)]
    bias = torch.stack([torch.einsum("pdu,qev->pqdeuv", *case) for case in cases], dim=2)
    bias[:, :, 1:] -= bias[:, :, :1]
    return _Sums(
        repeated=lands_2d.sum((6, 7)).reshape(16, 9).to(device),
        expanded=lands_2d.reshape(16, 36).to(device),
        bias=bias.reshape(16, 36).to(device),
    )


def subpixel_filters(weight: Tensor, bias: Tensor | None) -> list[FilterValues]:
    """After a nearest-neighbour upsample, for phases (0, 0), (0, 1), (1, 0) and (1, 1)."""
    low = _sums(weight.device).repeated @ weight.float().reshape(-1, 9).T
    filters = low.view(4, 2, 2, *weight.shape[:3]).permute(0, 3, 4, 5, 1, 2)
    bias = None if bias is None else bias.float()
    return [FilterValues(each, bias) for each in filters]


def expanded_subpixel_filters(
    weight: Tensor, bias: Tensor | None, recipe: Recipe, expansion: Tensor, shift: Tensor | None
) -> list[FilterValues]:
    """After a 1x1 layer (E, s) whose outputs are (row, column, time, channel). Each filter's bias
    is a table of the four cases."""
    sums, runs = _sums(weight.device), time_runs(recipe)
    out_channels, channels = weight.shape[:2]
    slots = max(tap.slot for tap in runs) + 1
    expansion = expansion.reshape(4, len(expansion) // (4 * channels), channels, -1)
    low = weight.new_zeros((slots, 16, out_channels * expansion.shape[3]), dtype=torch.float32)
    biases = low.new_zeros((4, 4, out_channels))
    for tap, run in runs.items():
        taps = weight[:, :, run].sum(2, dtype=torch.float32).permute(2, 3, 0, 1)
        taps = taps.reshape(9, 1, out_channels, channels)
        products = taps @ expansion[:, tap.phase].float()
        low[tap.slot].addmm_(sums.expanded, products.view(36, -1))
        if shift is not None:
            shifts = taps[:, 0] @ shift.view(4, -1, channels)[:, tap.phase].float().T
            biases.view(16, -1).addmm_(sums.bias, shifts.transpose(1, 2).reshape(36, -1))
    if bias is not None:
        biases[:, 0] += bias.float()
    filters = low.view(slots, 4, 2, 2, out_channels, -1).permute(1, 4, 5, 0, 2, 3)
    return [FilterValues(filters[phase], biases[phase]) for phase in range(4)]
