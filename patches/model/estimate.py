"""Tells ComfyUI what memory the plans save, so that it keeps more weights on the card.

ComfyUI asks before anything is captured. So the first sampling at a size keeps stock's estimate,
which also has room for the check of each new plan against the block's own ops.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.sampler_helpers
from torch import Tensor

from .report import ModelReport

#: Of ComfyUI's estimate, this much is always kept. The rest of the model needs about that, and so
#: does a block that falls back.
_LEAST_SHARE = 0.6


def _shapes(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape
    values = value.values() if isinstance(value, dict) else value
    return tuple(map(_shapes, values)) if isinstance(value, dict | list | tuple) else type(value)


class Estimate:
    """Remembers the last sampling's size, and what its plans saved."""

    def __init__(self) -> None:
        self._size: object = None
        self._saved = 0

    def note(self, report: ModelReport) -> None:
        self._saved = max(report.stock_bytes - report.plan_bytes, 0) * report.is_wholly_fused

    @contextmanager
    def lowered(self, patcher: Any, shape: Any, conds: Any, options: Any) -> Iterator[None]:
        """ComfyUI asks the model that all clones share, so the change is undone."""
        model = patcher.model
        size = tuple(shape), _shapes(conds), _shapes(options), id(patcher), patcher.patches_uuid
        saved, factor = self._saved * (size == self._size), model.memory_usage_factor
        self._size, self._saved = size, 0
        try:
            if saved:
                usual, _ = comfy.sampler_helpers.estimate_memory(patcher, shape, conds)
                model.memory_usage_factor = factor * max(1 - saved / usual, _LEAST_SHARE)
            yield
        finally:
            model.memory_usage_factor = factor
