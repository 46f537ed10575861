"""Replays a block's steps, whose Python takes longer than a fast card takes to run an image.

A model's blocks are alike, so the trace of one step serves every block for the whole sampling.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ....kernels_native.runtime import Trace, TraceInputs, record_trace

#: A prompt's length is part of a step's form, so a server meets ever more of them.
_MOST_FORMS = 128
_PLAIN = {type(None), bool, int, float, str}
_NESTED = tuple, list


def _form(values: Sequence[Any], inputs: TraceInputs, seen: dict[int, Hashable]) -> Hashable:
    if id(values) in seen:
        return seen[id(values)]
    seen[id(values)] = "as", len(seen)
    form: list[Hashable] = [type(values)]
    for value in values:
        if type(value) in _PLAIN:
            form.append(value)
        elif isinstance(value, Tensor):
            form.append(inputs.layout(value))
        else:
            form.append(_form(value, inputs, seen) if isinstance(value, _NESTED) else value)
    return tuple(form)


class Traces:
    def __init__(self) -> None:
        #: True for a form that has run once, and False for one that cannot be traced.
        self._traces: dict[Hashable, Trace | bool] = {}

    def run(
        self,
        work: Callable[[], None],
        operands: tuple[object, ...],
        live: Sequence[Callable[..., Any]],
        device: torch.device,
    ) -> None:
        """``operands`` is nested tuples of all the tensors and values that the work depends on."""
        inputs = TraceInputs()
        form = _form(operands, inputs, {})
        known = self._traces.get(form)
        if isinstance(known, Trace):
            comfy.ops.run_every_op()
            known.play(inputs, live, device)
        elif known:
            self._traces[form] = record_trace(work, inputs, live) or False
        else:
            work()  # the first run may test and time kernels
            if len(self._traces) >= _MOST_FORMS:
                self._traces.clear()
            self._traces.setdefault(form, True)
