"""Keeps the launches of the last few plans, so that running one again costs little on the host."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..kernels_native import _loader
from ..kernels_native._backend import TENSOR_CORE
from ..kernels_native._tape import Tape
from . import steps
from .plan import Plan

_KEPT_PLANS = 4
# A tape takes some 2 KB a step.
_LONGEST_PLAN = 30_000

_tapes: dict[tuple[Plan, torch.device, str], Tape] = {}


class Replay:
    """A tape is taken off the shelf while it is in use, and only a finished run puts it back."""

    def __init__(self, plan: Plan, arena: Tensor) -> None:
        self._tape: Tape | None = None
        if plan.target.backend.is_native and len(plan.steps) <= _LONGEST_PLAN:
            self._key = plan, arena.device, _loader.route(arena.device.index)
            self._tape = _tapes.pop(self._key, None) or Tape(arena.data_ptr())
            self._tape.move_to(arena.data_ptr())
            self._stream = torch.cuda.current_stream(arena.device)

    def play(self, index: int) -> bool:
        """Launches a step again, if it was recorded."""
        if self._tape is None or index not in self._tape.takes:
            return False
        self._tape.play(index, self._stream)
        return True

    def record(self, index: int, step: steps.Step) -> AbstractContextManager[None]:
        """Records a step that is nothing but our own launches within the arena."""
        ours = isinstance(step, steps.Normalise | steps.Copy | steps.Accumulate | steps.Finish) or (
            isinstance(step, steps.Convolve) and step.jobs[0].shape.backend in TENSOR_CORE
        )
        return self._tape.record(index) if ours and self._tape else nullcontext()

    def keep(self) -> None:
        if self._tape is not None:
            _tapes[self._key] = self._tape
            for key in list(_tapes)[:-_KEPT_PLANS]:
                del _tapes[key]
