"""What the plans of both kinds of program have in common."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import Size
from .memory import Memory
from .target import TokenTarget


@dataclass(frozen=True, eq=False)
class TokenPlan:
    """A few numbers that set the loops of a run, whatever the clip's length."""

    size: Size
    target: TokenTarget

    @property
    def memory(self) -> Memory:
        raise NotImplementedError

    @property
    def cost(self) -> float:
        """Its time, relative to the least that its work could take."""
        raise NotImplementedError

    @property
    def held_frames(self) -> int:
        """The most output frames that are begun but not whole at one time."""
        return 0

    @property
    def bytes(self) -> int:
        """All the VRAM that the call takes, beyond the layers' own weights."""
        return self.memory.bytes

    @property
    def ram_bytes(self) -> int:
        return self.memory.ram_bytes
