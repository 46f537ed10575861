"""``precision="auto"``: fp16 sums, where the card gains and a crop of the input keeps the promise.

The promise is that of docs/precision.md. Its reference is the engine's torch back end in fp32,
which borrows one layer at a time, so no fp32 copy of the model is made.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...engine.kinds import Target
from ...engine.plan import BudgetTooSmall
from ...engine.tokens import TokenProgram
from ..families import Network
from ..memory import is_out_of_memory
from . import probes

#: A call with fewer pixels, in all its frames, would not repay the trial.
LEAST_PIXELS = 12_000_000
#: A transformer needs this many times more: attention is only a tenth of its work.
_FOR_TRANSFORMERS = 8
_CROP_PIXELS, _LEAST_CROP = 128, 4
# In dB. The promise; and the margin, since a whole clip's worst frame is worse than a crop's.
_BELOW_STOCK, _ENOUGH, _MARGIN = 1, 65, 2


class Verdict(NamedTuple):
    precision: str
    reason: str


def least_pixels(network: Network) -> int:
    return LEAST_PIXELS * (_FOR_TRANSFORMERS if isinstance(network.program, TokenProgram) else 1)


def crop_of(argument: Tensor, network: Network, width: int) -> Tensor:
    """The first clip's first frames, about their centre. ``width`` is the picture's."""
    side = max(_CROP_PIXELS * argument.shape[-1] // width, _LEAST_CROP)
    top, left = (max(length - side, 0) // 2 for length in argument.shape[-2:])
    crop = argument[:1, ..., top : top + side, left : left + side]
    return crop[:, :, : network.probe[1]] if crop.dim() == 5 == 1 + len(network.probe) else crop


def trial(
    model: Module, operation: str, network: Network, target: Target, crop: Tensor, room: int
) -> Verdict:
    """``target`` sums in fp16. The model is loaded, and the crop is on its device."""
    crop = crop.to(target.dtype)
    try:
        stock = probes.on_stock(model, operation, crop)
        ours = probes.on_engine(model, network, crop, target, room)
        exact = probes.on_engine_in_fp32(model, network, crop, room)
    except Exception as error:
        if isinstance(error, BudgetTooSmall | MemoryError) or is_out_of_memory(error):
            return Verdict("full", "there is too little memory to try fp16 sums on a crop")
        return Verdict("full", f"fp16 sums could not be tried on a crop ({error})")
    if ours is None or exact is None or not stock.isfinite().all():
        return Verdict("full", "a crop's result with fp16 sums is not finite")
    reached = _worst_psnr(ours, exact)
    needed = min(_worst_psnr(stock, exact) - _BELOW_STOCK, _ENOUGH) + _MARGIN
    reason = f"fp16 sums reach {reached:.1f} dB on a crop, where {needed:.1f} are needed"
    return Verdict("fp16_accumulate" if reached >= needed else "full", reason)


def _worst_psnr(result: Tensor, exact: Tensor) -> float:
    """Of ``[N, C, T, H, W]`` or ``[N, C, H, W]``, with the reference's own range as the peak."""
    errors = (result - exact).square().mean((1, -2, -1))
    return float(10 * torch.log10((exact.max() - exact.min()) ** 2 / errors.max()))
