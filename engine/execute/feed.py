"""A clip that arrives frame by frame, of which only what a plan will still read is kept."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import torch
from torch import Tensor

from ..ir import steps
from ..plan import Plan

#: Starts at the first frame, and gives CPU float32 ``[H, W, C]`` that are the reader's to keep.
OpenFrames = Callable[[], Generator[Tensor, None, None]]

_AHEAD = 4
_ALL = slice(None)


def read_ahead(frames: Generator[Tensor, None, None]) -> Generator[Tensor, None, None]:
    """The same frames, made a few early on a worker thread. Closing it stops the thread."""
    with closing(frames), ThreadPoolExecutor(1, "halo-reader") as worker:
        coming = deque(worker.submit(next, frames, None) for _ in range(_AHEAD))
        try:
            while (frame := coming.popleft().result()) is not None:
                coming.append(worker.submit(next, frames, None))
                yield frame
        finally:
            worker.shutdown(cancel_futures=True)


class Feed:
    """Stands for one clip ``[1, T, H, W, C]``. Each run of a plan reads it from the start."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(
        self, open_frames: OpenFrames, frame_bytes: int, tile: tuple[slice, ...] = (_ALL, _ALL)
    ) -> None:
        self._open, self._frame_bytes, self._tile = open_frames, frame_bytes, tile

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Feed:
        """``[:, :, rows, columns]`` is a tile of it."""
        if isinstance(index, slice):
            return self
        return Feed(self._open, self._frame_bytes, index[2:])

    def ram_bytes(self, plan: Plan) -> int:
        row_bytes = plan.size.width * plan.program.input.channels * self.dtype.itemsize
        window = _frames_kept(plan) * plan.size.height * row_bytes
        return window + plan.overhead.input.block_bytes + (_AHEAD + 1) * self._frame_bytes

    def open(self, plan: Plan) -> Window:
        return Window(read_ahead(self._open()), _frames_kept(plan), self._tile)


class Window:
    """The newest frames of a feed, indexed as ``[clip, frames, rows]``."""

    dtype, device = Feed.dtype, Feed.device

    def __init__(
        self, frames: Generator[Tensor, None, None], length: int, tile: tuple[slice, ...]
    ) -> None:
        self._frames, self._tile, self._read = frames, tile, 0
        self._kept: deque[Tensor] = deque(maxlen=length)

    def __getitem__(self, index: tuple[int, slice, slice]) -> Tensor:
        _, frames, rows = index
        while self._read < frames.stop:
            frame = next(self._frames)
            tile = frame[self._tile]
            # A view would keep the whole frame alive.
            self._kept.append(tile if tile.shape == frame.shape else tile.clone())
            self._read += 1
        ages = range(frames.start - self._read, frames.stop - self._read)
        return torch.stack([self._kept[age][rows] for age in ages])

    def close(self) -> None:
        self._frames.close()
        self._kept.clear()


def _frames_kept(plan: Plan) -> int:
    """A plan in bands comes back to earlier frames, once for each band."""
    read = most = 0
    for step in plan.steps:
        if isinstance(step, steps.Load):
            read = max(read, step.frames.stop)
            most = max(most, read - step.frames.start)
    return most
