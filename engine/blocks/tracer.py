"""Records the ops that Python code runs on tensors that have a layout and no values.

Nothing is computed or allocated, so a capture costs milliseconds at any size, and has no effect.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .graph import ForeignCall, Graph, Op, Ref, dense, instances, mapped

_aten = torch.ops.aten
_META = torch.device("meta")
_LIFTS = (_aten.lift_fresh.default, _aten.lift_fresh_copy.default)
#: The layout of each op's new result, by those of its arguments. Working one out takes most of a
#: capture's time, and a model's blocks ask the same over and over.
_results: dict[str, Ref] = {}
_MOST_RESULTS = 4096
_READS_VALUES = (_aten.item, _aten._local_scalar_dense, _aten.is_nonzero, _aten.equal)


class NotCapturable(BaseException):
    """The code does something that a graph cannot stand for. The message is the fallback reason.

    It is no ``Exception``, so that the code's own handlers let it pass.
    """


class Traced(Tensor):
    """Claims the real tensor's device. Its twin on the meta device works out shapes and aliases."""

    meta: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, meta: Tensor, device: torch.device) -> Traced:
        layout = meta.shape, meta.stride(), meta.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=meta.dtype, device=device)
        self.meta = meta
        return self

    def _address(self, *args: Any, **kwargs: Any) -> Any:
        raise NotCapturable("it hands a tensor's address to code outside torch")

    def _values(self, *args: Any, **kwargs: Any) -> Any:
        raise NotCapturable("it reads a tensor's values in Python")

    data_ptr = untyped_storage = __dlpack__ = _address
    __cuda_array_interface__ = property(_address)
    tolist = numpy = _values

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **keywords: Any) -> Any:
        raise RuntimeError("a tensor without values was kept from Halo's capture of a block")


class Watched(Traced):
    """Notes whether anything at all is asked of it. One that is only passed along is no input."""

    is_touched = False

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in instances(Watched, (args, kwargs)):
            each.is_touched = True
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _storage(meta: Tensor) -> int:
    return meta.untyped_storage()._cdata


class Tracer(TorchDispatchMode):
    """Within a ``with`` block, adds each op to the current graph. ``aside`` surrounds its own work.

    Use it in inference mode, where composite ops such as norms reach it whole.
    """

    def __init__(
        self, device: torch.device, aside: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        super().__init__()
        self._device, self._aside = device, aside
        self._numbers: dict[int, int] = {}
        #: Each buffer's first tensor, which keeps its storage's identity from passing to another.
        self._wholes: list[tuple[Tensor, Ref]] = []
        self._tensors: list[weakref.ref[Traced]] = []
        self._inputs: list[Ref] = []
        self._ops: list[Op] = []

    def ref(self, tensor: Tensor) -> Ref:
        if not isinstance(tensor, Traced) or _storage(tensor.meta) not in self._numbers:
            raise NotCapturable("it uses a tensor that is neither an argument nor a parameter")
        meta = tensor.meta
        if meta.is_conj() or meta.is_neg():
            raise NotCapturable("it takes a conjugate view of a tensor")
        layout = tuple(meta.shape), meta.stride(), int(meta.storage_offset())
        is_elsewhere = tensor.device != self._device
        return Ref(self._numbers[_storage(meta)], meta.dtype, *layout, is_elsewhere)

    def _wrap(self, meta: Tensor, device: torch.device, kind: type[Traced] = Traced) -> Traced:
        traced, storage = kind(meta, device), _storage(meta)
        if storage not in self._numbers:
            self._numbers[storage] = len(self._wholes)
            self._wholes.append((meta, self.ref(traced)))
        self._tensors.append(weakref.ref(traced))
        return traced

    def _new(self, like: Ref, device: torch.device, kind: type[Traced] = Traced) -> Traced:
        with self._aside(), torch._C._DisableTorchDispatch():
            return self._wrap(_meta_like(like), device, kind)

    def input(
        self, like: Ref, device: torch.device, is_watched: bool = False
    ) -> tuple[Traced, int]:
        """A new input of the graph with the layout of ``like``, and the number of its buffer."""
        traced = self._new(like, device, Watched if is_watched else Traced)
        self._inputs.append(self.ref(traced))
        if isinstance(traced, Watched):
            traced.is_touched = False
        return traced, self._inputs[-1].buffer

    def is_untouched_input(self, ref: Ref) -> bool:
        written = (each.buffer for op in self._ops for each in op.writes)
        return any(each.buffer == ref.buffer for each in self._inputs) and ref.buffer not in written

    def call(
        self, target: Any, args: tuple[Any, ...], like: Tensor, shape: Sequence[int]
    ) -> Traced:
        """Adds an op whose result is contiguous, with the dtype and device of ``like``."""
        result = self._new(dense(0, like.dtype, *shape), like.device)
        self._ops.append(Op(target, mapped(self.ref, Tensor, args), {}, (self.ref(result),)))
        return result

    def live(self) -> list[Ref]:
        """A view for each tensor that Python still holds."""
        return [self.ref(x) for x in (each() for each in self._tensors) if x is not None]

    def cut(self, kept: Iterable[Ref], again: Iterable[Ref] = ()) -> tuple[Graph, list[Ref]]:
        """Ends the graph, whose outputs are the buffers of ``kept``. Gives those buffers too, with
        inputs among them. They are the next graph's inputs, and so are those of ``again``."""
        wholes = [self._wholes[number][1] for number in sorted({ref.buffer for ref in kept})]
        outputs = tuple(whole for whole in wholes if whole not in self._inputs)
        needed, ops = {ref.buffer for ref in (*wholes, *self._inputs)}, list[Op]()
        for op in reversed(self._ops):
            made = (ref.buffer for ref in (*op.results, *op.writes) if ref)
            if isinstance(op.target, ForeignCall) or needed.intersection(made):
                ops.insert(0, op)
                needed |= {ref.buffer for ref in op.refs}
        named = {ref.buffer for ref in (*wholes, *(ref for op in ops for ref in op.refs))}
        inputs = tuple(ref for ref in self._inputs if ref.buffer in named)
        others = {ref.buffer for ref in again} - {ref.buffer for ref in wholes}
        self._inputs, self._ops = wholes + [ref for ref in self._inputs if ref.buffer in others], []
        return Graph(inputs, tuple(ops), outputs), wholes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._aside():
            if func in _LIFTS:
                return self._constant(args[0])
            return self._dispatch(func, args, kwargs or {})

    def _constant(self, tensor: Tensor) -> Traced:
        """What ``torch.tensor`` makes of Python's numbers."""
        if isinstance(tensor, Traced):
            return tensor
        result = self._new(dense(0, tensor.dtype, *tensor.shape), tensor.device)
        options = {"dtype": tensor.dtype, "device": tensor.device}
        self._ops.append(Op(torch.tensor, (tensor.tolist(),), options, (self.ref(result),)))
        return result

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket in _READS_VALUES:
            raise NotCapturable("it reads a tensor's values in Python")
        if func is _aten.detach_.default:
            return args[0]
        if torch.Tag.inplace_view in func.tags:
            raise NotCapturable(f"it changes a tensor's layout in place, with {func}")
        described = mapped(self.ref, Tensor, (args, kwargs))
        tensors: list[Traced] = list(instances(Tensor, (args, kwargs)))
        device = _result_device(func, tensors, instances(torch.device, (args, kwargs)))
        known = len(self._wholes)
        key = repr((func, device, mapped(lambda ref: ref[1:], Ref, described)))
        is_moved = bool(tensors) and device != tensors[0].device
        layout = _results.get(key)
        returned = _meta_like(layout) if layout else _on_meta(func, args, kwargs, is_moved)
        given = {id(each.meta): each for each in tensors}
        result = mapped(
            lambda x: given[id(x)] if id(x) in given else self._wrap(x, device), Tensor, returned
        )
        made = [self.ref(each) for each in instances(Tensor, result)]
        results = tuple(ref if ref.buffer >= known else None for ref in made)
        writes = tuple(instances(Ref, _written(func, *described)))
        fresh = [ref for ref in results if ref]
        if len({ref.buffer for ref in fresh}) < len(fresh) or any(ref.offset for ref in fresh):
            raise NotCapturable(f"{func} returns views of a tensor of its own")
        if fresh and not writes and isinstance(result, Tensor):
            if len(_results) > _MOST_RESULTS:
                _results.clear()
            _results[key] = fresh[0]
        if fresh or writes:
            if _is_random(func, named_arguments(func, args, kwargs)):
                raise NotCapturable("it draws random numbers")
            self._ops.append(Op(func, described[0], described[1], results, writes))
        return result


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, defaults included."""
    schema = func._schema.arguments
    named = {each.name: each.default_value for each in schema}
    return named | {each.name: value for each, value in zip(schema, args, strict=False)} | kwargs


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if not func._schema.is_mutable:
        return []
    named, schema = named_arguments(func, args, kwargs), func._schema.arguments
    return [named[each.name] for each in schema if each.alias_info and each.alias_info.is_write]


def _is_random(func: Any, named: dict[str, Any]) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags and named.get("dropout_p") != 0


def _result_device(func: Any, tensors: list[Traced], named: Iterable[torch.device]) -> torch.device:
    for device in named:
        is_current = device.type == "cuda" and device.index is None
        return torch.device("cuda", torch.cuda.current_device()) if is_current else device
    devices = [each.device for each in tensors]
    if func._schema.is_mutable:
        return devices[0]
    return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))


def _meta_like(like: Ref) -> Tensor:
    return torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=_META)


def _on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_moved: bool) -> Any:
    args, kwargs = mapped(lambda x: x.meta, Tensor, (args, kwargs))
    args, kwargs = mapped(lambda device: _META, torch.device, (args, kwargs))
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs["device"] = _META
    try:
        result = func(*args, **kwargs)
    except NotImplementedError as error:
        raise NotCapturable(f"the shape of what {func} gives is not known without it") from error
    # Between two devices, `to` copies.
    return result.clone() if is_moved and func.overloadpacket is _aten.to else result
