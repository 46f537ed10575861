"""Finds, for each value of a graph, an expression that one of the token kernels computes.

Rules are local, and an op that none knows stays a call. So a change in a block costs the time of
the ops that changed, and never the block or its result.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from . import matrices as m
from . import windows
from .graph import AttentionCall, Graph, LinearCall, Op, Ref, dense, mapped
from .layouts import Layout, Mapping, coalesced, paired
from .matrices import Call, Matrix, Use, Value, View
from .tracer import named_arguments
from .windows import Window, finished

_COPIES = ("clone", "contiguous", "to", "_to_copy", "type_as", "reshape", "flatten")
_ROPE = re.compile(r"comfy_kitchen::(?:apply_|(rms_))rope(_split_half)?(1)?_?")
_ADALN = {"comfy_kitchen::adaln": "layer", "comfy_kitchen::rms_adaln": "rms"}
#: The kernels read channels this many at a time.
_RUN = 8
_WIDEST_NORM, _WIDEST_HEAD = 16_384, 256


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


def _define(value: Value, source: Value | Matrix, layout: Layout | None) -> None:
    if layout and (mapping := Mapping.between(value.whole, layout)):
        value.source, value.mapping = source, mapping


def _is_computed(use: Any) -> bool:
    """Whether a tensor is the result of an expression that has not been stored."""
    source = windows.located(use).source if isinstance(use, Use) else None
    parts = m.parts_of(source) if isinstance(source, Matrix) else ()
    return any(not isinstance(part, m.Stored | m.Kept | m.Residual) for part in parts)


def _rebuilt(x: Window, build: Callable[..., Matrix | None], *more: Matrix | None) -> Window | None:
    others = [each for each in more if each is not None]
    matrix = m.by_parts(build, x.matrix, *others) if len(others) == len(more) else None
    return Window(matrix, x.layout) if matrix else None


class _Rules:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._kept: dict[Matrix, m.Kept] = {}
        self._copies: dict[Use, Value] = {}
        #: For a value that is ``1 + t``, the same value with ``t`` as its source.
        self._less_one: dict[Value, Value] = {}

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
                _define(value, *window)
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
                _define(new, *state)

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

    # How tensors are read.

    def _window(self, use: Use, settle: bool = True) -> Window | None:
        """Its matrix may be one that waits to be fused further."""
        view = windows.located(use)
        if isinstance(view.source, Matrix) and (
            found := windows.window_of(view.source, view.layout)
        ):
            is_residual = any(isinstance(part, m.Residual) for part in m.parts_of(found.matrix))
            if not (settle and is_residual):
                return found
            if whole := finished(view.source):
                kept = self._kept.setdefault(whole, m.Kept(whole.rows, whole.columns, whole))
                use.value.source = kept
                return windows.window_of(kept, view.layout)
        return self._in_memory(use)

    def _in_memory(self, use: Use) -> Window | None:
        for view in (windows.exact(use, self._dtype), View(use.value, Layout.of(use.ref))):
            source = view.source
            dtype = source.dtype if isinstance(source, Value) else self._dtype
            is_retyped = source is use.value and use.ref.dtype != dtype
            if (
                dtype == self._dtype
                and not is_retyped
                and (found := windows.window_in_memory(view))
            ):
                return found
        return self._transposed(use)

    def _transposed(self, use: Use) -> Window | None:
        """A tensor whose channels lie apart is copied once, for all the kernels that read it."""
        ref = use.ref
        if not ref.dtype == use.value.dtype == self._dtype or min(ref.strides, default=0) < 1:
            return None
        if use not in self._copies:
            self._copies[use] = Value(dense(0, ref.dtype, *ref.shape))
            _define(self._copies[use], use.value, Layout.of(ref))
        copy = self._copies[use]
        return windows.window_in_memory(View(copy, Layout.of(copy.whole))) if copy.source else None

    def _operand(self, use: Use) -> Window | None:
        """Its matrix is one that a kernel computes, and has whole runs of channels."""
        found = self._window(use)
        if found and (matrix := finished(found.matrix)):
            found = Window(matrix, found.layout)
        elif found:
            found = self._in_memory(use)
        return found if found and found.matrix.columns % _RUN == 0 else None

    def _memory(self, use: Any) -> View | None:
        is_float = isinstance(use, Use) and use.ref.dtype in (self._dtype, torch.float32)
        is_plain = is_float and use.ref.dtype == use.value.dtype
        return windows.exact(use, self._dtype) if is_plain else None

    def _table(self, use: Any, like: Window) -> Matrix | None:
        view = self._memory(use)
        return windows.table(view, like) if view else None

    def _table_less_one(self, use: Any, like: Window) -> Matrix | None:
        view = self._memory(use)
        shadow = (
            self._less_one.get(view.source) if view and isinstance(view.source, Value) else None
        )
        if not (view and shadow and shadow.source and shadow.mapping):
            return None
        layout = shadow.mapping.of(view.layout)
        return layout and windows.table(View(shadow.source, layout), like)

    def _note_one_plus(self, a: Any, b: Any, result: Value) -> None:
        use, number = (a, b) if isinstance(a, Use) else (b, a)
        if isinstance(number, int | float) and number == 1 and (view := self._memory(use)):
            self._less_one[result] = shadow = Value(result.whole)
            _define(shadow, view.source, view.layout)

    # Ops that only move elements.

    def _copy(self, name: str, named: dict[str, Any], result: Value) -> bool:
        if name not in (*_COPIES, "repeat", "repeat_interleave", "cat"):
            return False
        if name == "cat":
            self._concatenate(named["tensors"], named["dim"], result)
            return True
        use = named.get("self")
        if not isinstance(use, Use) or use.ref.dtype != use.value.dtype:
            return True
        view, shape = windows.located(use), result.whole.shape
        stored = view.source.dtype if isinstance(view.source, Value) else self._dtype
        is_widened = stored.is_floating_point and (stored.itemsize, result.dtype) == (
            2,
            torch.float32,
        )
        if result.dtype != stored and not is_widened:
            return True
        axes = [*view.layout.axes]
        if name == "repeat":
            axes = [()] * (len(shape) - len(axes)) + axes
            axes = [coalesced([(n, 0), *a]) for n, a in zip(named["repeats"], axes, strict=True)]
        elif name == "repeat_interleave":
            if not isinstance(named["repeats"], int) or named["dim"] is None:
                return True
            axes[named["dim"]] = coalesced([*axes[named["dim"]], (named["repeats"], 0)])
        layout = Layout(view.layout.offset, tuple(axes))
        _define(result, view.source, layout if layout.shape == shape else layout.reshaped(shape))
        return True

    def _concatenate(self, uses: list[Use], axis: int, result: Value) -> None:
        shape = result.whole.shape
        axis %= len(shape)
        if not any(map(_is_computed, uses)) or any(u.ref.dtype != result.dtype for u in uses):
            return
        parts = [each for each in map(self._window, uses) if each]
        model = max(parts, key=lambda part: part.layout.shape[axis]) if parts else None
        if len(parts) < len(uses) or not model or any(len(a) > 1 for a in model.layout.axes):
            return
        if not model.layout.axes[axis]:
            return
        steps = [a[0][1] if a else 0 for a in model.layout.axes]
        order = sorted(range(len(shape)), key=lambda each: -steps[each])

        def in_order(sizes: tuple[int, ...]) -> Layout:
            strides = dense(0, self._dtype, *(sizes[each] for each in order)).strides
            own = tuple(strides[order.index(each)] for each in range(len(sizes)))
            return Layout.of(Ref(0, self._dtype, sizes, own))

        if any(part.layout != in_order(part.layout.shape) for part in parts):
            return
        found, width = [part.matrix for part in parts], model.matrix.columns
        if steps[axis] >= width and {each.columns for each in found} == {width}:
            runs = math.prod(shape[each] for each in order[: order.index(axis)])
            cut = ((x, i, x.rows // runs) for i in range(runs) for x in found)
            if runs <= 32:
                joined = m.stack([m.take_rows(x, i * n, (i + 1) * n) for x, i, n in cut])
                _define(result, joined, in_order(shape))
        elif steps[axis] * model.layout.shape[axis] == width and len({x.rows for x in found}) == 1:
            _define(result, m.side_by_side(found), in_order(shape))

    # Leaves.

    def _linear(self, layer: LinearCall, use: Use, result: Value) -> None:
        if layer.form is None or use.ref.dtype != self._dtype:
            return
        for x in (self._operand(use), self._in_memory(use)):
            if x and x.layout.axes[-1] == ((layer.inputs, 1),) == ((x.matrix.columns, 1),):
                rows = [
                    [(n, s // layer.inputs * layer.outputs) for n, s in a] for a in x.layout.axes
                ]
                layout = Layout(0, (*map(tuple, rows[:-1]), ((layer.outputs, 1),)))
                _define(result, m.Linear(x.matrix.rows, layer.outputs, x.matrix, layer), layout)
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
        _define(result, attention, by_token)

    # Ops on each token.

    def _expressions(self, name: str, named: dict[str, Any], out: Ref) -> Sequence[Window | None]:
        if found := _ROPE.fullmatch(name):
            has_norm, is_split, is_one = map(bool, found.groups())
            return self._rope(has_norm, is_split, is_one, [*named.values()])
        if name in _ADALN and len(named) == 4:
            x, scale, shift, eps = named.values()
            normed = self._norm(x, _ADALN[name], eps, None, None)
            scaled = normed and _rebuilt(normed, _with_scale, self._table(scale, normed))
            return [scaled and _rebuilt(scaled, _with_shift, self._table(shift, scaled))]
        match name.removeprefix("aten::").removesuffix("_"):
            case "layer_norm" | "rms_norm" as kind if len(named["normalized_shape"]) == 1:
                # torch's default is that of the dtype in which it sums.
                eps = torch.finfo(torch.float32).eps if named["eps"] is None else named["eps"]
                vectors = named["weight"], named.get("bias")
                return [self._norm(named["input"], kind.removesuffix("_norm"), eps, *vectors)]
            case "silu" | "sigmoid" | "relu" | "gelu" as kind:
                activation: Any = "gelu_tanh" if named.get("approximate") == "tanh" else kind
                x = self._operand(named["self"]) if _is_computed(named["self"]) else None
                return [x and _rebuilt(x, lambda x: m.Activated(x.rows, x.columns, x, activation))]
            case "mul":
                return [self._product(named["self"], named["other"], out)]
            case "add" if named["alpha"] == 1:
                pair = named["self"], named["other"]
                terms = [(self._term(a, out), b) for a, b in (pair, pair[::-1])]
                terms.sort(
                    key=lambda t: not (t[0] and isinstance(m.parts_of(t[0].matrix)[0], m.Scaled))
                )
                return [next(filter(None, (self._sum(x, b, out) for x, b in terms if x)), None)]
            case "addcmul" if named["value"] == 1:
                product = self._product(named["tensor1"], named["tensor2"], out)
                return [product and self._sum(product, named["self"], out)]
        return []

    def _term(self, use: Any, out: Ref) -> Window | None:
        return self._window(use) if _is_computed(use) and use.ref.shape == out.shape else None

    def _norm(self, use: Use, kind: Any, eps: float, gain: Any, bias: Any) -> Window | None:
        x, width = self._operand(use), use.ref.shape[-1]
        if not x or x.layout.axes[-1] != ((width, 1),) or width % _RUN:
            return None
        if width > (_WIDEST_NORM if width == x.matrix.columns else _WIDEST_HEAD):
            return None
        if width < _WIDEST_HEAD and not _is_computed(use) and len(use.ref.shape) > 3:
            return None  # each head would be a token of its own, which torch does faster
        vectors: list[Matrix | None] = []
        for given in (gain, bias):
            view = self._memory(given)
            vectors.append(windows.vector(view, x.matrix.rows) if view else None)
            if given is not None and vectors[-1] is None:
                return None
        matrix = m.Norm(x.matrix.rows, x.matrix.columns, x.matrix, kind, eps, width, *vectors)
        edges = [(a, b) for a, b, _ in m.spans(x.matrix)] if isinstance(x.matrix, m.Rows) else []
        return Window(m.stack([m.take_rows(matrix, *each) for each in edges] or [matrix]), x.layout)

    def _rope(self, has_norm: bool, is_split: bool, is_one: bool, given: list[Any]) -> list[Any]:
        count = 1 if is_one else 2
        tensors, matrices, rest = given[:count], given[count], given[count + 1 :]
        gains, (eps, *more) = (rest[:count], rest[count:]) if has_norm else ([None] * 2, [0, *rest])
        view, found = self._memory(matrices), []
        if view is None or len(more) > has_norm or len(matrices.ref.shape) < 3:
            return []
        for use, gain in zip(tensors, gains, strict=False):
            head_dim = use.ref.shape[-1]
            rotated = (more and more[0]) or head_dim
            x = (
                self._norm(use, "rms", eps, gain or gains[0], None)
                if has_norm
                else self._operand(use)
            )
            fits = matrices.ref.shape[-3:] == (rotated // 2, 2, 2) and head_dim <= _WIDEST_HEAD
            if not (x and fits and _is_computed(use)) or x.layout.axes[-1] != ((head_dim, 1),):
                return []
            pairing: Any = "split" if is_split else "adjacent"

            def rope(
                x: Matrix, table: Matrix, head_dim: int = head_dim, how: Any = pairing
            ) -> Matrix:
                return m.Rope(x.rows, x.columns, x, head_dim, table, how)

            found.append(
                None if head_dim % _RUN else _rebuilt(x, rope, windows.rope_table(view, x))
            )
        return found

    def _product(self, a: Any, b: Any, out: Ref) -> Window | None:
        orders = [(x, y) for x, y in ((a, b), (b, a)) if isinstance(x, Use)]
        orders = [(x, y) for x, y in orders if x.ref.shape == out.shape]
        orders.sort(key=lambda pair: not _is_computed(pair[0]))
        for rule in (self._times_number, self._gated, self._modulated, self._scaled):
            for use, other in orders:
                if found := rule(use, other):
                    return found
        return None

    def _times_number(self, use: Use, number: Any) -> Window | None:
        def scaled(x: Matrix) -> Matrix | None:
            return replace(x, factor=x.factor * number) if isinstance(x, m.Activated) else None

        x = self._window(use) if isinstance(number, int | float) and _is_computed(use) else None
        return x and _rebuilt(x, scaled)

    def _gated(self, use: Use, other: Any) -> Window | None:
        gate = self._window(other) if _is_computed(other) else None
        if not gate or not all(isinstance(part, m.Activated) for part in m.parts_of(gate.matrix)):
            return None
        x = self._operand(use)
        if not x or len(gate.layout.axes) > len(x.layout.axes) or x.matrix.rows != gate.matrix.rows:
            return None
        run, rest = divmod(x.matrix.columns, gate.matrix.columns)
        wanted = [(x.matrix.rows * gate.matrix.columns, run, 1), (run, 1, 0)][: 1 + (run > 1)]
        dims = paired(x.layout.axes, gate.layout.broadcast_to(x.layout.shape).axes)
        if rest or dims != wanted or (run > 1 and run % _RUN):
            return None
        return _rebuilt(x, lambda x, gate: m.Gated(x.rows, x.columns, x, gate), gate.matrix)

    def _modulated(self, use: Use, other: Any) -> Window | None:
        x = self._operand(use) if _is_computed(use) else None
        return x and _rebuilt(x, _with_scale, self._table_less_one(other, x))

    def _scaled(self, use: Use, other: Any) -> Window | None:
        x = self._operand(use) if isinstance(other, Use) else None
        return x and _rebuilt(
            x, lambda x, t: m.Scaled(x.rows, x.columns, x, t), self._table(other, x)
        )

    def _sum(self, x: Window, other: Any, out: Ref) -> Window | None:
        if not isinstance(other, Use):
            return None
        if shifted := _rebuilt(x, _with_shift, self._table(other, x)):
            return shifted
        if other.ref.shape != out.shape or not out.dtype == other.ref.dtype == self._dtype:
            return None
        residual = self._operand(other)
        is_alike = residual and (residual.layout, residual.matrix.rows) == (x.layout, x.matrix.rows)
        return _rebuilt(
            x, _residual, residual.matrix if residual and is_alike else self._own(other, x)
        )

    def _own(self, use: Use, like: Window) -> Matrix | None:
        """A tensor in memory as a matrix of the same rows as ``like``."""
        found = windows.table(View(use.value, Layout.of(use.ref)), like)
        is_plain = found and all(getattr(part, "group", 0) == 1 for part in m.parts_of(found))
        return found if is_plain and use.ref.dtype == use.value.dtype else None


def _is_plain(x: Matrix | None) -> bool:
    return isinstance(x, m.Norm) and x.width == x.columns and x.shift is None


def _with_scale(x: Matrix, scale: Matrix) -> Matrix | None:
    is_free = isinstance(x, m.Norm) and _is_plain(x) and x.scale is None
    return replace(x, scale=scale) if is_free else None  # type: ignore[call-arg]


def _with_shift(part: Matrix, shift: Matrix) -> Matrix | None:
    x = finished(part)
    if not (isinstance(x, m.Norm) and _is_plain(x) and isinstance(shift, m.Stored)):
        return None
    if x.scale is None:
        # A norm that is added to every token's own values is a residual branch.
        return None if shift.group == 1 and shift.rows > 1 else replace(x, shift=shift)
    assert isinstance(x.scale, m.Stored)
    groups = {(t.group, t.first % t.group) for t in (x.scale, shift) if not t.is_vector}
    return replace(x, shift=shift) if len(groups) < 2 else None


def _residual(part: Matrix, residual: Matrix) -> Matrix | None:
    x, gate = (part.x, part.table) if isinstance(part, m.Scaled) else (finished(part), None)
    return (
        x and m.Residual(x.rows, x.columns, residual, x, gate) if part.columns % _RUN == 0 else None
    )
