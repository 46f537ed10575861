"""The memory of a transformer's plan: one workspace of named regions, and what it takes beside."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...kernels_native.util import ceil_div, round_up
from ..ir import Size
from ..plan import DEVICE_SLOTS, HOST_SLOTS, Staging

ALIGNMENT = 512
# Gains, RoPE's tables, libraries' workspaces, the torch twins' passes and the allocator's rounding.
_SUNDRY_BYTES = 128 << 20
# The values in a block of frames on its way out.
_BLOCK_VALUES = 6 << 20


class Memory(NamedTuple):
    #: The workspace's parts in order, each with its bytes.
    regions: tuple[tuple[object, int], ...]
    #: What single steps take from the allocator and give back.
    transient: int
    input: Staging
    output: Staging
    #: What waits in RAM.
    spilled: int = 0

    @property
    def workspace_bytes(self) -> int:
        return sum(size for _, size in self.regions)

    @property
    def bytes(self) -> int:
        staged = DEVICE_SLOTS * (self.input.block_bytes + self.output.block_bytes)
        return self.workspace_bytes + self.transient + staged + _SUNDRY_BYTES

    @property
    def ram_bytes(self) -> int:
        ways = self.input, self.output
        return self.spilled + sum(way.host_slots * way.block_bytes for way in ways)


def aligned(regions: Iterable[tuple[object, int]]) -> tuple[tuple[object, int], ...]:
    return tuple((name, round_up(size, ALIGNMENT)) for name, size in regions)


def staging_in(block: Size, channels: int) -> Staging:
    return Staging(block.frames * block.height * block.width * channels, HOST_SLOTS)


def staging_out(band: Size, channels: int) -> Staging:
    """Whole frames of the band."""
    frame = band.height * band.width * channels
    return Staging(frame * min(ceil_div(_BLOCK_VALUES, frame), band.frames), HOST_SLOTS)
