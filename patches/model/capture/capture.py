"""Runs a module's Python once, on twins and on tensors without values, and keeps what it did.

Another pack's code is never run here. A call to it is a leaf, which ends a segment: a replay calls
the leaf for real, and goes on with a segment that was captured for a result of that shape.
"""

from __future__ import annotations

import random
import time
from collections.abc import Hashable, Sequence
from functools import partial
from inspect import isfunction, ismodule
from types import CodeType, FrameType
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import comfy.ops
import torch
from torch import Tensor, nn

from ....engine.blocks import (
    AttentionCall,
    ForeignCall,
    NotCapturable,
    Ref,
    Traced,
    Tracer,
    Watched,
    instances,
)
from ...guards import Bindings, Witness, is_local, is_stock_class, mentioned, pack_of
from ..attention import SLOT, Attention, by_token, is_default, result_shape, watch_default
from ..operands import linear_call
from . import reads
from .positions import Position
from .reads import (
    ARGS,
    KWARGS,
    MODULES,
    RESULTS,
    Absent,
    Keys,
    Path,
    Probe,
    Reads,
    TensorLike,
)
from .segments import Choice, Segment, Source
from .structure import Settings, Structure, class_of, is_linear, own_callable
from .templates import Describer
from .twins import KEEPS_STATE, PositionTwin, TwinDict, Twins, item

#: What ComfyUI's loading leaves on a layer. A twin's parameters are always at hand.
_LOADING = ("_v", "_prefetch")
#: The steps of a path that lead to ComfyUI's lists of callbacks.
_PATCHES = ((reads.entry, "patches"), (reads.entry, "patches_replace"))


class _Stop(BaseException):
    """Nothing is known of the next leaf's result."""


class Capture:
    """One run of the Python. The roots have the results of the leaves that have been called.

    A trial leaves out callbacks, and takes children as their classes have them. It tells whether
    the code after a leaf can be captured, before that leaf has had any effect.
    """

    def __init__(
        self,
        structure: Structure,
        settings: Settings,
        bindings: Bindings,
        roots: Sequence[Any],
        past: Sequence[Sequence[Any]],
        leaves: dict[int, tuple[str, int]],
        is_trial: bool = False,
    ) -> None:
        self._structure, self._settings, self._leaves = structure, settings, leaves
        self._roots = [*roots[:2], list(roots[2]), roots[3]]
        self._past, self._is_trial = past, is_trial
        self._witness = Witness(bindings, self._on_call)
        self._tracer = Tracer(settings.ops.device, self._witness.looking_away)
        self._twins, self._checked = Twins(), set[CodeType]()
        self._lists: dict[int, tuple[Path, list[Any], list[Any]]] = {}
        self._objects: dict[Path, Any] = {}
        self._describe = Describer(self._tracer, self._lists)
        self._wrapper = comfy_attention.wrap_attn(print).__code__
        self.segments: list[tuple[Probe, Hashable, Segment]] = []
        #: The innermost module that was running when the capture failed.
        self.culprit: int | None = None
        self.has_guessed = self.stopped = self.has_foreign_code = False
        #: Whether another pack's code is a leaf, which must never be called twice for one call.
        self.meets_others = False
        self._begin({})

    def _begin(self, sources: dict[int, Source]) -> None:
        past = self._past[len(self.segments)] if len(self.segments) < len(self._past) else ()
        self._reads, self._sources, self._segment = Reads(self._roots, past), sources, Segment()
        self._tensors: dict[object, Traced] = {}
        #: The tensors among the options, and where each was read.
        self._watched: dict[int, tuple[Watched, set[int]]] = {}

    def run(self, method: str) -> None:
        """Fills ``segments``. If it raises ``NotCapturable``, the last has the fallback reason."""
        try:
            try:
                with torch.inference_mode():
                    self._run(method)
            except _Stop:
                self.stopped = True
            except Exception as error:
                if not self.has_guessed:
                    reason = f"its code cannot run without values ({type(error).__name__}: {error})"
                    raise NotCapturable(reason) from error
                self.stopped = True
            self._check_state()
        except NotCapturable as error:
            self._segment.fallback_reason = str(error)
            self._add()
            raise
        finally:
            self._witness.bindings.restore()
            # The twins refer to this object, which would keep the model until a collection.
            vars(self).update(
                _structure=None, _settings=None, _roots=None, _reads=None, _past=(), _objects={}
            )

    def _run(self, method: str) -> None:
        kind = type(self._structure.modules[0])
        self._witness.bindings.add_attribute(kind, method)
        root, args = self.twin(item(MODULES, 0)), self.twin(ARGS)
        kwargs = {name: self.twin((*KWARGS, (reads.entry, name))) for name in self._keys(KWARGS)}
        with self._tracer, self._witness:
            result = getattr(kind, method)(root, *args, **kwargs)
        self._check_state()
        self._cut(result, [])

    def _keys(self, path: Path) -> Keys:
        return self._reads.read((*path, (reads.keys, None)))

    def _check_state(self) -> None:
        lists = self._lists.values()
        are_same = all([*map(id, now)] == [*map(id, then)] for _, now, then in lists)
        if not (are_same and self._twins.are_unchanged() and self._witness.bindings.hold()):
            raise NotCapturable(KEEPS_STATE)

    def _add(self) -> None:
        for tensor, places in self._watched.values():
            for place in () if tensor.is_touched else places:
                self._reads.ignore_layout(place)
        self._watched.clear()
        probe = self._reads.probe()
        self.segments.append((probe, probe.key(self._reads.values), self._segment))

    def _is_parameter(self, ref: Ref) -> bool:
        source = self._sources.get(ref.buffer)
        return bool(source and source.name and self._tracer.is_untouched_input(ref))

    def _cut(self, value: Any, live: list[Ref]) -> list[Ref]:
        segment, refs = self._segment, list[Ref]()
        segment.template = self._describe(value, refs)
        # A parameter is fetched again if it is needed again, and is not held through a leaf.
        own = [ref for ref in live if self._is_parameter(ref)]
        segment.graph, wholes = self._tracer.cut([*refs, *(x for x in live if x not in own)], own)
        every = [*segment.graph.inputs, *segment.graph.outputs]
        segment.sources = [self._sources[ref.buffer] for ref in segment.graph.inputs]
        segment.kept = [(whole, every.index(whole)) for whole in wholes]
        self._add()
        return wholes

    # What the code may not do.

    def _on_call(self, frame: FrameType) -> bool:
        code = frame.f_code
        if self._witness.foreign:
            self.has_foreign_code = True
            raise NotCapturable(f"it calls {self._witness.foreign}")
        if frame.f_globals["__name__"].startswith("comfy_kitchen.backends"):
            raise NotCapturable(
                f"it calls comfy-kitchen's {code.co_name}, which is no torch operator"
            )
        if code is self._wrapper:
            # This wrapper is every attention function's, and not every model gives it options.
            keywords = frame.f_locals["kwargs"]
            keywords["transformer_options"] = {SLOT: partial(self._attention, dict(keywords))}
            keywords.pop("preferred_attention", None)
        elif code not in self._checked:
            self._checked.add(code)
            for table, name in mentioned(code, frame.f_globals):
                _check_global(table[name], table is frame.f_globals)
        return code is comfy.ops.run_every_op.__code__

    # The twins' reads.

    def twin(self, path: Path) -> Any:
        with self._witness.looking_away():
            return self._twin(path)

    def _twin(self, path: Path) -> Any:
        place = self._reads.place(path)
        value = self._reads.values[place]
        kind = type(value)
        if value is Position:
            return PositionTwin(path)
        is_given = path[:1] != MODULES or len(path) > 3
        if kind in (*reads.TENSORS, TensorLike):
            is_option = len(path) > 2 and path[-1][0] is reads.entry
            tensor = self._input(id(value), value, Source("read", place), is_option)
            if isinstance(tensor, Watched):
                self._watched.setdefault(id(value), (tensor, set()))[1].add(place)
            return tensor
        is_callback = is_given and callable(value) and value is not Absent
        if kind in (Keys, slice) or (reads.is_constant(value) and not is_callback):
            return value
        if path[:-1] == MODULES:
            return self._object(path, class_of(value))
        if self._is_trial and is_callback and _is_patch(path):
            return Absent
        if isinstance(value, list | tuple):
            items = [self._twin(item(path, index)) for index in range(len(value))]
            items = [each for each in items if each is not Absent]
            if kind is list:
                self._lists[id(items)] = path, items, list(items)
                return items
            if kind is tuple or hasattr(kind, "_make"):
                return getattr(kind, "_make", tuple)(items)
        if kind is dict:
            return TwinDict(self, path)
        if isinstance(value, Tensor):
            raise NotCapturable(f"it is given a {kind.__name__}")
        is_plain = kind.__module__.startswith("comfy") and kind.__new__ is object.__new__
        return self._object(path, kind, is_opaque=not is_plain or isinstance(value, nn.Module))

    def _object(self, path: Path, kind: type, is_opaque: bool = False) -> Any:
        if path not in self._objects:
            self.has_foreign_code |= is_local(kind)
            self._objects[path] = self._twins.of(self, path, kind, is_opaque)
        return self._objects[path]

    def _input(self, key: object, value: Any, source: Source, is_watched: bool = False) -> Traced:
        if key not in self._tensors:
            like = TensorLike.of(value) if isinstance(value, Tensor) else value
            ref = Ref(0, like.dtype, like.shape, like.strides)
            device = like.device or self._settings.ops.device
            self._tensors[key], buffer = self._tracer.input(ref, device, is_watched)
            self._sources[buffer] = source
        return self._tensors[key]

    def attribute(self, path: Path, kind: type, name: str) -> Any:
        with self._witness.looking_away():
            if path[:-1] == MODULES:
                found = self._of_module(path, name)
            else:
                found = self._twin((*path, (reads.field, name)))
            if found is Absent:
                self._witness.bindings.add_attribute(kind, name)
                _check_global(getattr(kind, name, None), True)
            return found

    def _of_module(self, path: Path, name: str) -> Any:
        structure, place = self._structure, path[-1][1]
        module = structure.modules[place]

        def child(of: nn.Module | None) -> Any:
            return of if of is None else self._twin(item(MODULES, structure.places[id(of)]))

        if name == "_modules":
            return {key: child(each) for key, each in module._modules.items()}
        if name in module._modules:
            return child(module._modules[name])
        if name in module._parameters or name in module._buffers:
            return self._parameter(path, name)
        if isinstance(module, comfy.ops.CastWeightBiasOp):
            if name in ("weight_function", "bias_function"):
                return [partial(self._lent, place, name.removesuffix("_function"))]
            if name in ("comfy_cast_weights", "comfy_force_forward"):
                return True
            if name in _LOADING:
                return Absent
        found = self._twin((*path, (own_callable, name)))
        if found is Absent and name == "forward" and place in structure.forms:
            return partial(self._linear, place)
        return found

    def _parameter(self, path: Path, name: str) -> Any:
        place = path[-1][1]
        like = self._reads.read((*path, (reads.parameter, name)))
        module = self._structure.modules[place]
        if name == "weight" and Structure.is_int8(module) and not self._structure.forms.get(place):
            raise NotCapturable("it may go past a layer's own code to its int8 weight")
        return like and self._input((place, name), like, Source("parameter", place, name))

    def _lent(self, place: int, name: str, cast: Tensor) -> Traced:
        """Stands where ComfyUI applies a LoRA, and so gets what it would lend."""
        with self._witness.looking_away():
            like = TensorLike.of(cast)
            return self._input((place, name, cast.dtype), like, Source("lent", place, name))

    # The twins' calls.

    def call(self, twin: Any, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if path[:-1] != MODULES:
            with self._witness.looking_away():
                callee = self._reads.read(path)
                pack, kind = pack_of(callee), type(callee)
            # A part of the model is followed. So is a callee that gets the block's own functions.
            is_part = path[:1] == MODULES or any(map(isfunction, args))
            if (
                is_part
                and kind.__module__.startswith("comfy.ldm.")
                and issubclass(type(twin), kind)
            ):
                return kind.__call__(twin, *args, **kwargs)
            return self._leaf(twin, None, f"a callback of {pack}", args, kwargs)
        place, structure = path[-1][1], self._structure
        kind = type(structure.modules[place])
        is_plain = (
            self._is_trial and is_stock_class(kind) and not is_linear(structure.modules[place])
        )
        has_failed = place in self._leaves and len(self.segments) >= self._leaves[place][1]
        if place in structure.foreign and (has_failed or not is_plain):
            return self._leaf(twin, place, structure.foreign[place], args, kwargs)
        if has_failed:
            return self._leaf(twin, place, self._leaves[place][0], args, kwargs)
        try:
            forward = partial(kind.forward, twin) if place in structure.foreign else twin.forward
            return forward(*args, **kwargs)
        except (NotCapturable, Exception):
            self.culprit = place if self.culprit is None else self.culprit
            raise

    def _linear(self, place: int, input: Tensor) -> Tensor:
        with self._witness.looking_away():
            module, form = self._structure.modules[place], self._structure.forms[place]
            if torch.is_autocast_enabled(input.device.type):
                raise NotCapturable("it calls a layer under autocast")
            if input.shape[-1] != module.in_features:
                raise ValueError(f"a layer of {module.in_features} inputs gets {input.shape[-1]}")
            form = form if input.dtype == self._settings.ops.dtype else None
            target = linear_call(module, place, form, input, place in self._structure.convertible)
            return self._tracer.call(target, (input,), input, (*input.shape[:-1], target.outputs))

    def _leaf(self, twin: Any, place: int | None, around: str, args: Any, kwargs: Any) -> Any:
        with self._witness.looking_away():
            self._check_state()
            self._tensors.clear()
            results, segment = self._roots[2], self._segment
            wholes = self._cut((twin, args, kwargs), self._tracer.live())
            name = "" if place is None else f"{self._structure.names[place]}: "
            segment.module, segment.around = place, name + around
            is_foreign = place is None or place in self._structure.foreign
            self.meets_others |= is_foreign and not around.endswith("of ComfyUI")
            segment.following = Choice(dict(self._leaves))
            self._begin(
                self._sources | {ref.buffer: Source("carried", i) for i, ref in enumerate(wholes)}
            )
            if len(self.segments) > len(results):
                results.append(self._guess(place, args))
            return self._twin(item(RESULTS, len(self.segments) - 1))

    def _guess(self, place: int | None, args: tuple[Any, ...]) -> TensorLike:
        """A wrong guess is only a segment that no replay takes."""
        x = args[0] if args else None
        if (place is None and not self._is_trial) or not isinstance(x, Traced):
            raise _Stop
        module, self.has_guessed = self._structure.modules[place or 0], True
        shape = (*x.shape[:-1], module.out_features) if is_linear(module) else tuple(x.shape)
        strides = tuple(torch.Size(shape[axis + 1 :]).numel() for axis in range(len(shape)))
        return TensorLike(x.dtype, shape, strides, x.device)

    def _attention(self, given: dict[str, Any], function: Any, *args: Any, **_: Any) -> Tensor:
        """Stands in ComfyUI's slot for attention. ``given`` has the keywords of the real call."""
        with self._witness.looking_away():
            watch_default(self._witness.bindings)
            options, preferred = (
                given.get("transformer_options") or {},
                given.get("preferred_attention"),
            )
            chosen = options.get(SLOT, None)
            is_free = chosen is None or chosen.__class__ is Attention
            is_free &= preferred is None or preferred.function is None
            ours, call = self._settings.attention, by_token(*args, **given)
            if is_free and ours and is_default(function) and not isinstance(call, str):
                q, k, v, scale, is_precise, finish = call
                takes_tiles = is_precise or not ours.takes_int8(k.shape[1])
                target = AttentionCall(scale, is_precise, takes_tiles)
                return finish(self._tracer.call(target, (q, k, v), q, q.shape))
            tensors = tuple(instances(Traced, (args, given)))
            self._segment.attention.append((function, self._describe((args, given), [])))
            self.has_foreign_code |= not reads.is_constant(function)
            is_comfyuis = is_free and reads.is_constant(function)
            foreign = ForeignCall(len(self._segment.attention) - 1, takes_views=is_comfyuis)
            return self._tracer.call(foreign, tensors, tensors[0], result_shape(*args, **given))


def _is_patch(path: Path) -> bool:
    """Whether the path leads into one of ComfyUI's lists of callbacks."""
    get, key = path[0]
    return _is_patch(key.table) if get is reads.looked_up else any(x in _PATCHES for x in path)


def _check_global(value: Any, is_named_directly: bool) -> None:
    if hasattr(type(value), "cache_info"):
        raise NotCapturable(KEEPS_STATE)
    home = value if ismodule(value) else getattr(value, "__self__", None)
    if is_named_directly and (home is random or home is time or isinstance(home, random.Random)):
        raise NotCapturable("it draws random numbers, or reads the clock")
    if type(value) in (dict, list, set) and is_named_directly:
        entries = value.values() if isinstance(value, dict) else value
        if not value or not all(callable(each) or reads.is_constant(each) for each in entries):
            raise NotCapturable(KEEPS_STATE)
