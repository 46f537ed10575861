"""Moves buffers between the arena and host memory, on a stream each way, behind the compute."""

from __future__ import annotations

from torch import Tensor

from ..kernels_native._lanes import Lane
from .arena import Moves, Placement
from .pinned import HostMemory
from .steps import Buffer

_OUT, _IN = 0, 1


class Spill:
    def __init__(self, placement: Placement, arena: Tensor, offsets: dict[Buffer, int]) -> None:
        self._arena, self._offsets, self._host_offsets = arena, offsets, placement.host_offsets
        self._host = HostMemory(placement.host_bytes, pin=arena.is_cuda)
        self._lanes = [Lane(arena.device, way == _OUT) for way in (_OUT, _IN) if arena.is_cuda]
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
        ends = [(self._host.bytes, self._host_offsets), (self._arena, self._offsets)]
        (target, to), (source, start) = ends if way == _OUT else reversed(ends)
        if self._lanes:
            bases = target.data_ptr(), source.data_ptr()
            copies = [(bases[0] + to[b], bases[1] + start[b], b.bytes) for b in buffers]
            self._lanes[way].start(index, copies, index in self._awaited[way])
            return
        for b in buffers:
            target[to[b] : to[b] + b.bytes] = source[start[b] : start[b] + b.bytes]
