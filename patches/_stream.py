"""Hands a decode's frames on whole, in order and exactly once, however the engine made them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..engine.run import Destination
from ..kernels_native._frames import ValueMap


class FrameStream:
    """Bands are put together here. A second attempt skips the frames that the first delivered."""

    def __init__(
        self, on_frames: Callable[[Tensor], object], height: int, values: ValueMap
    ) -> None:
        self._on_frames, self._height, self._values = on_frames, height, values
        self._next = (0, 0)

    def destination(self, final: bool) -> Destination:
        unfinished: dict[int, Tensor] = {}
        spoiled = False

        def consume(clip: int, frames: range, rows: range, block: Tensor) -> None:
            nonlocal spoiled
            if len(rows) < self._height:
                if rows.start == 0:
                    unfinished[frames.start] = block.new_empty(
                        (len(frames), self._height, *block.shape[2:])
                    )
                unfinished[frames.start][:, rows.start : rows.stop] = block
                if rows.stop < self._height:
                    return
                block = unfinished.pop(frames.start)
            if spoiled or (clip, frames.stop) <= self._next:
                return
            # An overflow is held back, because the call will be redone more safely.
            spoiled = not final and bool(block.sum().isnan())
            if not spoiled:
                delivered = self._next[1] if clip == self._next[0] else 0
                self._on_frames(block[max(delivered - frames.start, 0) :])
                self._next = (clip, frames.stop)

        return Destination(consume, torch.float32, on_host=True, values=self._values)
