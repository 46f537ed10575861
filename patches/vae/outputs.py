"""Where a call's frames go: into one tensor, or on to a consumer as they are finished."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Protocol

import comfy.model_management as management
import torch
from torch import Tensor

from ...engine.execute import Destination, into
from ...engine.kinds import Plan
from ...kernels_native.frame_io import ValueMap
from ...kernels_native.util import GIB
from ..memory import ram, vram
from .patch import Final

_BLOCK_FRAMES = 4
_CPU = torch.device("cpu")


def empty_result(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, channels_last: bool
) -> Tensor:
    """``[N, T, H, W, C]``, over memory in that order or in ``[N, C, T, H, W]``."""
    if torch.device(device).type == "cpu":
        require_result_ram(math.prod(shape) * dtype.itemsize, is_picture=channels_last)
    if channels_last:
        return torch.empty(shape, dtype=dtype, device=device)
    clips, *size, channels = shape
    return torch.empty((clips, channels, *size), dtype=dtype, device=device).movedim(1, -1)


def require_result_ram(result_bytes: int, is_picture: bool) -> None:
    advice = " Halo Decode to Video writes frames to a file as they come."
    require_ram(result_bytes, advice * is_picture)


def require_ram(result_bytes: int, advice: str, what: str = "result") -> None:
    """Stock would have the server killed for a result that neither RAM nor swap can hold."""
    if not ram.can_hold(result_bytes):
        message = (
            f"The {what} takes {result_bytes / GIB:.1f} GiB of RAM, and "
            f"{sum(ram.measure()) / GIB:.1f} GiB are available, swap included.{advice}"
        )
        raise Final(MemoryError(message))


class Output(Protocol):
    values: ValueMap
    #: What its consumer would take beside the plan. The call sets it to 0 if there is no room.
    vram_bytes: int

    def ram_need(self, plan: Plan | None) -> ram.Need:
        """The RAM that it takes with an exact plan, or, given None, in tiles."""

    def destination(self, plan: Plan, final: bool) -> Destination:
        """Asked for each attempt, and told whether a result that is not finite would stand."""

    def whole(self) -> Tensor:
        """All of ``[N, T, H, W, C]`` at once, for tiles to be blended in."""

    def require_whole(self) -> None:
        """Raises Final if RAM could not hold all of it, as stock needs to."""


class Filled:
    """A tensor ``[N, T, H, W, C]`` of any strides."""

    vram_bytes = 0

    def __init__(self, result: Tensor, values: ValueMap) -> None:
        self._result, self.values = result, values

    def ram_need(self, plan: Plan | None) -> ram.Need:
        return ram.Need(0, self._result.nbytes if self._result.device.type == "cpu" else 0)

    def destination(self, plan: Plan, final: bool) -> Destination:
        return into(self._result, self.values)

    def whole(self) -> Tensor:
        return self._result

    def require_whole(self) -> None:
        """It is held already."""


class Frames:
    """Hands frames on in order and exactly once, however many attempts it takes to make them."""

    def __init__(
        self,
        on_frames: Callable[[Tensor], object],
        on_start: Callable[[int], object] | None = None,
        vram_per_pixel: int = 0,
    ) -> None:
        self._on_frames, self._on_start, self._delivered = on_frames, on_start, 0
        self._vram_per_pixel = vram_per_pixel

    def vram_wanted(self, height: int, width: int, channels: int) -> int:
        """The consumer's own need, and one frame that has to be sent back to the device."""
        own = self._vram_per_pixel
        return height * width * (own + channels * torch.float32.itemsize) if own else 0

    def offer(self, first: int, block: Tensor, total: int, device: torch.device) -> None:
        """``first`` counts through all clips. It is never past the frames delivered so far."""
        if first + len(block) <= self._delivered:
            return
        if not self._delivered and self._on_start:
            self._on_start(total)
        fresh = block[self._delivered - first :]
        for part in (fresh,) if device.type in ("cpu", block.device.type) else fresh.split(1):
            self._on_frames(part.to(device, torch.float32))
        self._delivered = first + len(block)

    def offer_all(self, pictures: Tensor, device: torch.device, budget: int) -> None:
        """The decode is over, so all that it had of the device is free."""
        frames = pictures.reshape(-1, *pictures.shape[-3:])
        wanted = self.vram_wanted(*frames.shape[1:])
        free = int(management.get_free_memory(device)) if wanted and device.type == "cuda" else 0
        if not free or wanted > vram.room(free, device, budget).bytes:
            device = _CPU
        for first in range(self._delivered, len(frames), _BLOCK_FRAMES):
            self.offer(first, frames[first : first + _BLOCK_FRAMES], len(frames), device)


@cache
def _consumer_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all calls, because torch's allocator keeps a pool for each stream."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _beside_the_decode(device: torch.device) -> Iterator[None]:
    """On the decode's stream, the consumer would wait for all that is queued after its frames."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(stream := _consumer_stream(device)):
        try:
            yield
        finally:
            stream.synchronize()


class Streamed:
    """Puts bands together, and passes whole frames on."""

    def __init__(
        self, frames: Frames, shape: tuple[int, ...], values: ValueMap, device: torch.device
    ) -> None:
        self._frames, self._shape, self.values, self._device = frames, shape, values, device
        self.vram_bytes = frames.vram_wanted(*shape[2:])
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
        require_ram(self.ram_need(None).pageable, advice)

    def destination(self, plan: Plan, final: bool) -> Destination:
        clips, length, height, *_ = self._shape
        device = self._device if self.vram_bytes else _CPU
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
            with _beside_the_decode(device):
                # An overflow is held back, because the call will be redone more safely.
                spoiled = spoiled or (not final and bool(block.sum().isnan()))
                if spoiled:
                    return
                try:
                    self._frames.offer(clip * length + frames.start, block, clips * length, device)
                except Exception as error:  # a full disk, say, which no other decoder would mend
                    raise Final(error) from None

        # Bands wait for each other in RAM: they are cut because VRAM is short.
        on_host = not self.vram_bytes or plan.held_frames > 0
        return Destination(consume, torch.float32, on_host, self.values)
