"""Frames come from the host and go back to it in blocks, behind the compute.

Blocks pass through a short ring of staging slots, on the host and on the device, so neither VRAM
nor pinned memory grows with the clip.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ..plan import DEVICE_SLOTS, HOST_SLOTS, Staging
from . import pinned_pool
from .feed import Window
from .pinned import Pinning

#: Takes (clip, frames, rows, a ``[frames, rows, W, C]`` block that is valid during the call).
Consumer = Callable[[int, range, range, Tensor], None]


class _Ring:
    def __init__(
        self, staging: Staging, dtype: torch.dtype, device: torch.device, pinning: Pinning
    ) -> None:
        self.compute, self.side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        self._near = torch.empty((DEVICE_SLOTS, staging.values), dtype=dtype, device=device)
        self._turn, self._slots = 0, staging.host_slots
        # The slots may have been in use on the compute stream until now.
        self.side.wait_stream(self.compute)
        slot_bytes = staging.values * dtype.itemsize
        self._far = pinned_pool.borrow(slot_bytes, self._slots, device, pinning)

    def take(self, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The next slot on the device, and the next on the host."""
        near = self._near[self._turn % DEVICE_SLOTS]
        far = self._far.slab(self._turn % self._slots).view(near.dtype)
        self._turn += 1
        return near[: math.prod(shape)].view(shape), far[: math.prod(shape)].view(shape)

    def close(self) -> None:
        try:
            self.side.synchronize()
        finally:
            pinned_pool.give_back(self._far)
            del self._near


class Source:
    """Hands out blocks of ``[N, T, H, W, C]`` clips, on the device."""

    def __init__(
        self, clips: Tensor | Window, device: torch.device, staging: Staging, pinning: Pinning
    ) -> None:
        self.device, self._clips = device, clips
        self._dtype = (
            clips.dtype if clips.dtype in (torch.float16, torch.bfloat16) else torch.float32
        )
        staged = device.type == "cuda" and clips.device.type == "cpu"
        self._ring = _Ring(staging, self._dtype, device, pinning) if staged else None
        self._sent: deque[torch.cuda.Event] = deque(maxlen=HOST_SLOTS)
        self._read: deque[torch.cuda.Event] = deque(maxlen=DEVICE_SLOTS)

    def fetch(self, clip: int, frames: range, rows: range) -> Tensor:
        """Valid until the next call."""
        block = self._clips[clip, frames.start : frames.stop, rows.start : rows.stop]
        if (ring := self._ring) is None:
            return block.to(self.device, self._dtype)
        # Stage in the block's own memory order, so that the host only copies and never transposes.
        order = sorted(range(4), key=lambda axis: -block.stride()[axis])
        block = block.permute(order)
        near, far = ring.take(block.shape)
        if len(self._sent) == HOST_SLOTS:
            self._sent[0].synchronize()
        far.copy_(block)
        self._read.append(ring.compute.record_event())
        ring.side.wait_event(self._read[0])
        with torch.cuda.stream(ring.side):
            near.copy_(far, non_blocking=True)
        self._sent.append(ring.side.record_event())
        ring.compute.wait_event(self._sent[-1])
        return near.permute([order.index(axis) for axis in range(4)])

    def close(self) -> None:
        if self._ring:
            self._ring.close()
        self._ring = None


class Sink:
    """Takes finished blocks and gives them to ``consume``, in order.

    With ``to_host`` the blocks arrive on the CPU. They arrive on a worker thread if ``threaded``,
    and otherwise when their slot is wanted. An error is raised from a later ``receive``, or from
    ``drain``.
    """

    def __init__(
        self,
        consume: Consumer,
        row_shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        staging: Staging,
        pinning: Pinning,
        to_host: bool,
        threaded: bool,
    ) -> None:
        self._consume, self._row_shape = consume, row_shape
        self._dtype, self._device, self._to_host = dtype, device, to_host
        staged = to_host and device.type == "cuda"
        self._ring = _Ring(staging, dtype, device, pinning) if staged else None
        self._worker = ThreadPoolExecutor(1, "halo-frames") if threaded else None
        #: Each returns once its block has been consumed.
        self._pending: deque[Callable[[], None]] = deque()
        self._sent: deque[torch.cuda.Event] = deque(maxlen=DEVICE_SLOTS)
        self._failed = False

    @contextmanager
    def receive(self, clip: int, frames: range, rows: range) -> Iterator[Tensor]:
        """Lends a device block to write into."""
        if len(self._pending) == (HOST_SLOTS if self._to_host else DEVICE_SLOTS):
            self._pending.popleft()()
        shape, sent = (len(frames), len(rows), *self._row_shape), None
        if (ring := self._ring) is None:
            block = torch.empty(shape, dtype=self._dtype, device=self._device)
            yield block
            if self._to_host:
                block = block.cpu()
            elif self._worker is None:
                self._consume(clip, frames, rows, block)
                return
            elif block.is_cuda:
                compute = torch.cuda.current_stream(self._device)
                sent = compute.record_event(torch.cuda.Event(blocking=True))
        else:
            near, block = ring.take(shape)
            if len(self._sent) == DEVICE_SLOTS:
                ring.compute.wait_event(self._sent[0])
            yield near
            ring.side.wait_stream(ring.compute)
            with torch.cuda.stream(ring.side):
                block.copy_(near, non_blocking=True)
            sent = ring.side.record_event(torch.cuda.Event(blocking=self._worker is not None))
            self._sent.append(sent)
        deliver = partial(self._deliver, sent, clip, frames, rows, block)
        self._pending.append(self._worker.submit(deliver).result if self._worker else deliver)

    def _deliver(
        self, sent: torch.cuda.Event | None, clip: int, frames: range, rows: range, block: Tensor
    ) -> None:
        if self._failed:
            return
        self._failed = True
        if sent is not None:
            sent.synchronize()
        with torch.inference_mode():
            self._consume(clip, frames, rows, block)
        self._failed = False

    def drain(self) -> None:
        while self._pending:
            self._pending.popleft()()

    def close(self) -> None:
        """Lets the worker consume the blocks that are already finished, and frees the rest."""
        if self._worker:
            self._worker.shutdown()
        if self._ring:
            self._ring.close()
        self._ring = None
        self._pending.clear()
