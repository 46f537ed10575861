"""Moves buffers between the arena and host memory, on a stream each way, behind the compute."""

from __future__ import annotations

import torch
from torch import Tensor

from .arena import Moves, Placement
from .pinned import HostMemory
from .steps import Buffer


class Spill:
    def __init__(self, placement: Placement, arena: Tensor, offsets: dict[Buffer, int]) -> None:
        self._arena, self._offsets, self._host_offsets = arena, offsets, placement.host_offsets
        self._host = HostMemory(placement.host_bytes, pin=arena.is_cuda)
        self._streams: list[torch.cuda.Stream] = []
        if arena.is_cuda:
            self._compute = torch.cuda.current_stream(arena.device)
            self._streams = [torch.cuda.Stream(arena.device) for _ in range(2)]
        #: By direction (0 is to the host) and the step that started them.
        self._events: dict[tuple[int, int], torch.cuda.Event] = {}

    def before(self, index: int, moves: Moves) -> None:
        self._wait(0, moves.after_spill)
        self._start(1, index, moves.fetches)
        self._wait(1, moves.after_fetch)

    def after(self, index: int, moves: Moves) -> None:
        self._start(0, index, moves.spills)

    def close(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        self._host.close()
        del self._arena

    def _wait(self, direction: int, index: int) -> None:
        if index >= 0 and self._streams:
            self._compute.wait_event(self._events[direction, index])

    def _start(self, direction: int, index: int, buffers: list[Buffer]) -> None:
        if not buffers:
            return
        if not self._streams:
            self._copy(direction, buffers)
            return
        stream = self._streams[direction]
        stream.wait_stream(self._compute)
        with torch.cuda.stream(stream):
            self._copy(direction, buffers)
        self._events[direction, index] = stream.record_event()

    def _copy(self, direction: int, buffers: list[Buffer]) -> None:
        # Neighbours on both sides go as one transfer.
        runs: list[list[int]] = []
        for buffer in sorted(buffers, key=self._offsets.__getitem__):
            near, far = self._offsets[buffer], self._host_offsets[buffer]
            if runs and (near, far) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
                runs[-1][2] += buffer.bytes
            else:
                runs.append([near, far, buffer.bytes])
        for near, far, size in runs:
            here, there = self._arena[near : near + size], self._host.bytes[far : far + size]
            target, source = (here, there) if direction else (there, here)
            target.copy_(source, non_blocking=True)
