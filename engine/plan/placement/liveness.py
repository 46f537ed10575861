"""Live ranges: a buffer is live from the first step that names it to the last."""

from __future__ import annotations

from collections.abc import Sequence

from ...interrupts import polled
from ...ir import Buffer, Convolve, Normalise, Step, StepBehaviour, View


class Liveness:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        #: For each step, the buffers that it writes, and all that it names.
        self.written: list[list[Buffer]] = []
        self.operands: list[list[Buffer]] = []
        #: For each buffer, the steps that name it, in order.
        self.uses: dict[Buffer, list[int]] = {}
        step: StepBehaviour
        for index, step in enumerate(polled(steps)):
            self.written.append(written := step.writes())
            self.operands.append(operands := list(dict.fromkeys(step.reads() + written)))
            for buffer in operands:
                self.uses.setdefault(buffer, []).append(index)
        #: For each step, the outputs that take the place of an input whose live range stops there.
        self.in_place = [self._in_place(index, each) for index, each in enumerate(polled(steps))]
        #: The most bytes that are ever live, which is the least arena that needs no spills; and the
        #: most that one step names, which is the least with them.
        self.peak = self.max_step_bytes = live = 0
        for index, operands in enumerate(polled(self.operands)):
            named = freed = 0
            for buffer in operands:
                uses = self.uses[buffer]
                named += buffer.bytes
                live += buffer.bytes * (uses[0] == index)
                freed += buffer.bytes * (uses[-1] == index)
            shared = sum(buffer.bytes for buffer in self.in_place[index])
            self.peak = max(self.peak, live - shared)
            self.max_step_bytes = max(self.max_step_bytes, named - shared)
            live -= freed

    def side_by_side(self, index: int) -> bool:
        """Whether a step's outputs must follow one another in the arena."""
        step = self.steps[index]
        return isinstance(step, Normalise) and step.together

    def _in_place(self, index: int, step: Step) -> dict[Buffer, Buffer]:
        pairs = [
            (new.buffer, old.buffer)
            for new, old in _pointwise_pairs(step)
            if new and old and not new.slices and not old.slices
            if self.uses[new.buffer][0] == index == self.uses[old.buffer][-1]
            if (new.buffer.shape, new.buffer.bytes) == (old.buffer.shape, old.buffer.bytes)
        ]
        read = step.reads() if pairs else []
        return {new: old for new, old in pairs if read.count(old) == 1}


def _pointwise_pairs(step: Step) -> list[tuple[View | None, View | None]]:
    """Pairs (output, input) where each value is read before the one at its place is written. A kind
    of step that is not named here never works in place, which is always safe."""
    if isinstance(step, Convolve):
        own = [pair for job in step.jobs for pair in zip(job.outputs, job.residuals, strict=False)]
        return own + _pointwise_pairs(step.ahead.norm) if step.ahead else own
    if isinstance(step, Normalise) and not step.together:
        return list(zip(step.outputs, step.inputs, strict=True))
    return []
