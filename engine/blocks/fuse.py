"""Finds, for each value of a graph, an expression that one of the token kernels computes.

Rules are local, and an op that none knows stays a call. So a change in a block costs the time of
the ops that changed, and never the block or its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import matrices as m
from . import windows
from .graph import AttentionCall, Graph, LinearCall, Op, Ref, mapped
from .layouts import Layout, Mapping
from .matrices import Call, Matrix, Use, Value, View
from .moves import Moves
from .reading import define
from .token_rules import TokenRules
from .tracer import named_arguments
from .windows import Window


class Fused(NamedTuple):
    inputs: list[Value]
    #: In the block's order. All but the foreign ones may turn out not to be needed.
    calls: list[Call]
    outputs: list[Value]
    #: The last value of each input that the block writes.
    written: list[Value]


def fuse(graph: Graph, dtype: torch.dtype) -> Fused:
    """``dtype`` is that of the activations, in which every matrix is stored."""
    rules = _Rules(dtype)
    inputs = [Value(ref) for ref in graph.inputs]
    current = {value.whole.buffer: value for value in inputs}
    calls = []

    def use(ref: Ref) -> Use:
        return Use(current[ref.buffer], ref)

    for op in graph.ops:
        args, kwargs = mapped(use, Ref, (op.args, op.kwargs))
        call = Call(op.target, args, kwargs)
        call.results = [ref and Value(ref, call) for ref in op.results]
        olds = [current[ref.buffer] for ref in op.writes]
        call.updates = {old: Value(old.whole, call) for old in olds}
        if all(all(ref.shape) and not ref.is_elsewhere for ref in op.refs):
            rules.apply(call, op)
        made = [*filter(None, call.results), *call.updates.values()]
        current |= {value.whole.buffer: value for value in made}
        calls.append(call)
    written = [current[graph.inputs[place].buffer] for place in graph.written_inputs]
    return Fused(inputs, calls, [current[ref.buffer] for ref in graph.outputs], written)


class _Rules(Moves, TokenRules):
    def apply(self, call: Call, op: Op) -> None:
        result = call.results[0] if call.results else None
        if isinstance(call.target, LinearCall):
            assert result is not None
            self._linear(call.target, call.args[0], result)
        elif isinstance(call.target, AttentionCall):
            assert result is not None
            self._attention(call.target, call.args, result)
        elif hasattr(call.target, "_schema"):
            name = call.target._schema.name
            named = named_arguments(call.target, call.args, call.kwargs)
            if result and self._copy(name.removeprefix("aten::"), named, result):
                return
            outs = [*op.writes] or [ref for ref in op.results if ref]
            if (
                all(ref.dtype in (self._dtype, torch.float32) for ref in outs)
                and "out" not in named
            ):
                self._assign(call, outs, self._expressions(name, named, outs[0]))
            if result and name == "aten::add" and named["alpha"] == 1:
                self._note_one_plus(named["self"], named["other"], result)

    def _assign(self, call: Call, outs: list[Ref], found: Sequence[Window | None]) -> None:
        made = [each for each in found if each]
        if len(made) != len(outs):
            return
        if not call.updates:
            for value, window in zip(filter(None, call.results), made, strict=True):
                define(value, *window)
        for old, new in call.updates.items():
            state: Window | None = None
            own = (
                each for each in zip(outs, made, strict=True) if each[0].buffer == old.whole.buffer
            )
            for ref, window in own:
                if (state := self._written(old, state, ref, window)) is None:
                    break
            else:
                assert state is not None
                define(new, *state)

    def _written(self, old: Value, base: Window | None, ref: Ref, new: Window) -> Window | None:
        """The whole of a buffer, once ``ref`` within it holds ``new``."""
        if ref == old.whole:
            return new
        base = base or self._window(Use(old, old.whole), settle=False)
        mapping = base and ref.dtype == old.dtype and Mapping.between(old.whole, base.layout)
        layout = mapping and mapping.of(Layout.of(ref))
        part = base and layout and windows.region(layout, base.matrix.columns)
        if not (base and part) or (part.layout, part.columns) != (new.layout, new.matrix.columns):
            return None
        return Window(windows.spliced(base.matrix, part, new.matrix), base.layout)

    def _linear(self, layer: LinearCall, use: Use, result: Value) -> None:
        if layer.form is None or use.ref.dtype != self._dtype:
            return
        for x in (self._operand(use), self._in_memory(use)):
            if x and x.layout.axes[-1] == ((layer.inputs, 1),) == ((x.matrix.columns, 1),):
                rows = [
                    [(n, s // layer.inputs * layer.outputs) for n, s in a] for a in x.layout.axes
                ]
                layout = Layout(0, (*map(tuple, rows[:-1]), ((layer.outputs, 1),)))
                define(result, m.Linear(x.matrix.rows, layer.outputs, x.matrix, layer), layout)
                return

    def _attention(self, call: AttentionCall, uses: Sequence[Use], result: Value) -> None:
        if result.dtype != self._dtype:
            return
        views = [windows.exact(use, self._dtype) for use in uses]
        # Keys and values that were repeated for grouped-query attention are taken once.
        heads = [view.layout.axes[2] for view in views[1:]]
        if all(each and each[-1][1] == 0 for each in heads) and heads[0][-1] == heads[1][-1]:
            for place, view in enumerate(views[1:], 1):
                axes = view.layout.axes
                layout = Layout(view.layout.offset, (*axes[:2], axes[2][:-1], axes[3]))
                views[place] = View(view.source, layout)
        views = [windows.narrowed(view) for view in views]
        for place, (view, use) in enumerate(zip(views, uses, strict=True)):
            is_cast = isinstance(view.source, Value) and view.source.dtype != self._dtype
            is_spread = not all(stride for _, stride in view.layout.dims)
            if view.layout.strides is None or view.layout.strides[3] != 1 or is_cast or is_spread:
                views[place] = View(use.value, Layout.of(use.ref))
        if views[1].layout.shape != views[2].layout.shape:
            return
        batch, tokens, count, head_dim = result.whole.shape
        q, k, v = views
        by_token = Layout.of(result.whole)
        queries = q.source if isinstance(q.source, Matrix) and q.layout == by_token else None
        if queries and (queries.rows, queries.columns) != (batch * tokens, count * head_dim):
            queries = None
        attention = m.Attention(batch * tokens, count * head_dim, q, k, v, call, queries)
        define(result, attention, by_token)
