"""Recognises the wrapper's range mappings, so that they can be fused into the network's ends."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels_native.frame_io import ValueMap

IDENTITY = ValueMap()
TO_SIGNED = ValueMap(2.0, -1.0)
TO_PICTURE = ValueMap(0.5, 0.5, 0.0, 1.0)


def recognise(
    mapping: Callable[[Tensor], object], usual: ValueMap, channels: int, in_place: bool
) -> ValueMap | None:
    """What ``mapping`` does to a probe, if that is ``usual`` or nothing at all."""
    probe = torch.linspace(-3, 3, channels * 128, device="cpu").reshape(1, 2, 8, 8, channels)
    probe = probe.movedim(-1, 1)
    changed = probe.clone()
    try:
        returned = mapping(changed)
    except Exception:  # another pack's mapping may insist on real pictures
        return None
    result = changed if in_place else returned
    if not isinstance(result, Tensor) or result.shape != probe.shape:
        return None
    for known in (usual, IDENTITY):
        expected = (probe * known.scale + known.offset).clamp(known.low, known.high)
        if torch.allclose(result.to(expected), expected, rtol=0, atol=1e-6):
            return known
    return None
