"""Lets the last level's temporal halos wait in RAM between turns.

They take turns in two slots of the workspace. While one attention works on its halo, a side stream
takes the previous one's out of the other slot, and brings in the next one's.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..execute import PinnedMemory, Pinning, whole_pages

SLOTS = 2


def home_bytes(halo_bytes: int, count: int) -> int:
    return whole_pages(halo_bytes) * count


class HaloSpill:
    """Halo ``n`` of ``count`` has slot ``n % SLOTS``, and they are mostly used in order."""

    def __init__(self, slots: list[Tensor], count: int, pinning: Pinning) -> None:
        device, self._slots, self._count = slots[0].device, slots, count
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._homes = PinnedMemory(home_bytes(len(slots[0]), count), device, count, pinning)
        self._held: dict[int, int] = {}
        self._arrivals: dict[int, torch.cuda.Event] = {}
        self._spilled: set[int] = set()

    @contextmanager
    def lend(self, halo: int) -> Iterator[None]:
        slot = halo % SLOTS
        if self._held.get(slot) != halo:
            self._exchange(slot, None, halo)
        if arrival := self._arrivals.pop(slot, None):
            torch.cuda.current_stream(self._slots[slot].device).wait_event(arrival)
        yield
        self._exchange(slot, halo, halo + SLOTS if halo + SLOTS < self._count else slot)

    def close(self) -> None:
        try:
            if self._side:
                self._side.synchronize()
        finally:
            self._slots = []
            self._homes.close()

    def _exchange(self, slot: int, leaving: int | None, coming: int) -> None:
        near = self._slots[slot]
        if self._side:
            self._side.wait_stream(torch.cuda.current_stream(near.device))
        with torch.cuda.stream(self._side):
            if leaving is not None:
                self._homes.slab(leaving)[: len(near)].copy_(near, non_blocking=True)
                self._spilled.add(leaving)
            if coming in self._spilled:
                near.copy_(self._homes.slab(coming)[: len(near)], non_blocking=True)
        self._held[slot] = coming
        if self._side:
            self._arrivals[slot] = self._side.record_event()
