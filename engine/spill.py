"""Moves buffers between the arena and host memory, on a stream each way, behind the compute."""

from __future__ import annotations

from torch import Tensor

from ..kernels_native._lanes import Lane
from .arena import Moves, Placement
from .pinned import HostMemory
from .steps import Buffer

_OUT, _IN = 0, 1
# Each takes a millisecond or more to give back.
_SLABS = 8


class Spill:
    def __init__(self, placement: Placement, arena: Tensor, offsets: dict[Buffer, int]) -> None:
        self._arena, self._offsets, self._host_offsets = arena, offsets, placement.host_offsets
        self._lanes = [Lane(arena.device, way == _OUT) for way in (_OUT, _IN) if arena.is_cuda]
        self._host = HostMemory(placement.host_bytes, arena.device, _SLABS)
        self._awaited = (
            {moves.after_spill for moves in placement.moves},
            {moves.after_fetch for moves in placement.moves},
        )

    def before(self, index: int, moves: Moves) -> None:
        if self._lanes:
            self._lanes[_OUT].wait(moves.after_spill)
        if moves.fetches:
            self._start(_IN, index, moves.fetches)
        if self._lanes:
            self._lanes[_IN].wait(moves.after_fetch)

    def after(self, index: int, moves: Moves) -> None:
        if moves.spills:
            self._start(_OUT, index, moves.spills)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
        self._host.close()
        del self._arena

    def _start(self, way: int, index: int, buffers: list[Buffer]) -> None:
        copies = []
        for buffer in buffers:
            far = self._host_offsets[buffer]
            apart = self._offsets[buffer] - far
            for start, size in self._host.pieces(far, buffer.bytes):
                ends = (start, start + apart) if way == _OUT else (start + apart, start)
                copies.append((*ends, size))
        host, arena = self._host.bytes, self._arena
        target, source = (host, arena) if way == _OUT else (arena, host)
        if self._lanes:
            bases = target.data_ptr(), source.data_ptr()
            copies = [(bases[0] + to, bases[1] + start, size) for to, start, size in copies]
            self._lanes[way].start(index, copies, index in self._awaited[way])
            return
        for to, start, size in copies:
            target[to : to + size] = source[start : start + size]
