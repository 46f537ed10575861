"""Where a call's frames go: into one tensor, or on to a consumer as they are finished."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ...engine.execute import Destination, into
from ...engine.plan import Plan
from ...kernels_native.frame_io import ValueMap
from ...kernels_native.util import GIB
from ..memory import ram
from .patch import Final

_BLOCK_FRAMES = 4


def empty_result(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, channels_last: bool
) -> Tensor:
    """``[N, T, H, W, C]``, over memory in that order or in ``[N, C, T, H, W]``."""
    if torch.device(device).type == "cpu":
        advice = " Halo Decode to Video writes frames to a file as they come." * channels_last
        _require_ram(math.prod(shape) * dtype.itemsize, advice)
    if channels_last:
        return torch.empty(shape, dtype=dtype, device=device)
    clips, *size, channels = shape
    return torch.empty((clips, channels, *size), dtype=dtype, device=device).movedim(1, -1)


def _require_ram(result_bytes: int, advice: str) -> None:
    """Stock would have the server killed for a result that neither RAM nor swap can hold."""
    if not ram.can_hold(result_bytes):
        message = (
            f"The result takes {result_bytes / GIB:.1f} GiB of RAM, and "
            f"{sum(ram.measure()) / GIB:.1f} GiB are available, swap included.{advice}"
        )
        raise Final(MemoryError(message))


class Output(Protocol):
    values: ValueMap

    def ram_need(self, plan: Plan | None) -> ram.Need:
        """The RAM that it takes with an exact plan, or, given None, in tiles."""

    def destination(self, final: bool) -> Destination:
        """Asked for each attempt, and told whether a result that is not finite would stand."""

    def whole(self) -> Tensor:
        """All of ``[N, T, H, W, C]`` at once, for tiles to be blended in."""

    def require_whole(self) -> None:
        """Raises Final if RAM could not hold all of it, as stock needs to."""


class Filled:
    """A tensor ``[N, T, H, W, C]`` of any strides."""

    def __init__(self, result: Tensor, values: ValueMap) -> None:
        self._result, self.values = result, values

    def ram_need(self, plan: Plan | None) -> ram.Need:
        return ram.Need(0, self._result.nbytes if self._result.device.type == "cpu" else 0)

    def destination(self, final: bool) -> Destination:
        return into(self._result, self.values)

    def whole(self) -> Tensor:
        return self._result

    def require_whole(self) -> None:
        """It is held already."""


class Frames:
    """Hands frames on in order and exactly once, however many attempts it takes to make them."""

    def __init__(self, on_frames: Callable[[Tensor], object]) -> None:
        self._on_frames, self._delivered = on_frames, 0

    def offer(self, first: int, block: Tensor) -> None:
        """``first`` counts through all clips. It is never past the frames delivered so far."""
        if first + len(block) > self._delivered:
            self._on_frames(block[self._delivered - first :])
            self._delivered = first + len(block)

    def offer_all(self, pictures: Tensor) -> None:
        frames = pictures.reshape(-1, *pictures.shape[-3:])
        for first in range(self._delivered, len(frames), _BLOCK_FRAMES):
            self.offer(first, frames[first : first + _BLOCK_FRAMES].to("cpu", torch.float32))


class Streamed:
    """Puts bands together, and passes whole frames on."""

    def __init__(self, frames: Frames, shape: tuple[int, ...], values: ValueMap) -> None:
        self._frames, self._shape, self.values = frames, shape, values
        #: The whole clip, if tiles were blended: none of its frames is whole before the last tile.
        self.blended: Tensor | None = None

    def ram_need(self, plan: Plan | None) -> ram.Need:
        frame_bytes = math.prod(self._shape[2:]) * torch.float32.itemsize
        if plan is None:
            return ram.Need(0, math.prod(self._shape[:2]) * frame_bytes)
        return ram.Need(plan.held_frames * frame_bytes, 0)

    def whole(self) -> Tensor:
        if self.blended is None:
            self.blended = torch.empty(self._shape, dtype=torch.float32, device="cpu")
        return self.blended

    def require_whole(self) -> None:
        advice = " Halo could not stream it either: free some memory, or decode a shorter clip."
        _require_ram(self.ram_need(None).pageable, advice)

    def destination(self, final: bool) -> Destination:
        _, length, height, *_ = self._shape
        unfinished: dict[int, Tensor] = {}
        spoiled = False
        self.blended = None

        def consume(clip: int, frames: range, rows: range, block: Tensor) -> None:
            nonlocal spoiled
            if len(rows) < height:
                if rows.start == 0:
                    shape = (len(frames), height, *block.shape[2:])
                    unfinished[frames.start] = block.new_empty(shape)
                unfinished[frames.start][:, rows.start : rows.stop] = block
                if rows.stop < height:
                    return
                block = unfinished.pop(frames.start)
            # An overflow is held back, because the call will be redone more safely.
            spoiled = spoiled or (not final and bool(block.sum().isnan()))
            if not spoiled:
                try:
                    self._frames.offer(clip * length + frames.start, block)
                except Exception as error:  # a full disk, say, which no other decoder would mend
                    raise Final(error) from None

        return Destination(consume, torch.float32, on_host=True, values=self.values)
