"""Which frames a stage makes together.

A stage that is asked for one frame past the end of a block makes the whole next block, and asks
its own source for one frame past that. So blocks end where their readers' needs do: otherwise every
layer would run a block ahead of the next, and hold that many more frames.
"""

from __future__ import annotations

from collections.abc import Sequence

from .filters import recipe_for
from .program import Conv, Modulate, Program, Size, Span


class Blocks:
    def __init__(self, program: Program, sizes: Sequence[Size], step: int) -> None:
        self._sizes, self._step = sizes, step
        #: A frame at which one of the stage's blocks starts; by default frame 0 is alone.
        self._starts: dict[int, int] = {}
        self._spans: dict[int, Span] = {}
        stages = {index: program.stages[index] for index in reversed(program.live)}
        looks_ahead = any(isinstance(s, Conv) and s.ahead > 0 for s in stages.values())
        for index, stage in stages.items():
            if isinstance(stage, Conv | Modulate) and stage.norm and stage.norm.span:
                self._spans[stage.source] = stage.norm.span
                self._spans.setdefault(index, stage.norm.span)
            if isinstance(stage, Conv) and looks_ahead:
                last = self._starts.get(index, 1) - 1
                self._starts[stage.source] = recipe_for(stage, last, 1 << 40)[1][-1] + 1

    def end(self, index: int, start: int) -> int:
        total, stop = self._sizes[index].frames, start + self._step
        if start == 0 or index not in self._spans:
            stop -= (start - self._starts.get(index, 1)) % self._step
        elif stop < total:
            shared = self._spans[index].around(stop, total)
            stop = shared.start if shared.start > start else stop
        return min(stop, total)

    def within(self, index: int, start: int, stop: int) -> list[range]:
        blocks = []
        while start < stop:
            blocks.append(range(start, min(self.end(index, start), stop)))
            start = blocks[-1].stop
        return blocks
