"""Records a function's launches and torch ops, to repeat them on other tensors of the same layout.

Where a tape moves with one allocation, a trace has a base for each: those of its inputs, and those
that its ops make. It holds no tensor, and so no VRAM.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..catalog import Variant
from . import driver
from .launch_log import Launch, Maps, recording, tensor_map

_write_address = struct.Struct("<Q").pack_into
#: Launchers choose their paths by no coarser alignment.
_ALIGNMENT = 16


def _span(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


class TraceInputs:
    """Collects the tensors that traced work may touch."""

    def __init__(self) -> None:
        #: The first tensor seen of each allocation.
        self.bases: list[Tensor] = []
        self.starts: list[int] = []
        self._numbers: dict[tuple[int, int], int] = {}

    def layout(self, tensor: Tensor) -> Hashable:
        """Equal in any two calls that one trace can serve, as far as this tensor goes."""
        address, fresh = tensor.data_ptr(), len(self.bases)
        if (base := self._numbers.setdefault(_span(tensor), fresh)) == fresh:
            self.bases.append(tensor)
            self.starts.append(address)
        offset, lag = address - self.starts[base], address % _ALIGNMENT
        return base, offset, lag, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cuda


class _View(NamedTuple):
    base: int
    #: In bytes, from the base's first element.
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: Whether it is the base itself.
    is_whole: bool


class _Kernel(NamedTuple):
    launch: Launch
    #: Each is a place in the parameters, a base, and an offset from that; then a map's arguments.
    pointers: list[tuple[int, int, int]]
    maps: list[tuple[int, int, int, tuple[Any, ...]]]


class _Call(NamedTuple):
    #: A torch op, or the number of a live function.
    function: Callable[..., Any] | int
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    results: list[_View]


def _tensors(result: object) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [] if result is None else [result]


class Trace:
    def __init__(self, events: list[_Kernel | _Call], last_uses: dict[int, int]) -> None:
        self._events = events
        self._freed: list[list[int]] = [[] for _ in events]
        for base, event in last_uses.items():
            self._freed[event].append(base)

    def play(
        self, inputs: TraceInputs, live: Sequence[Callable[..., Any]], device: torch.device
    ) -> None:
        playing = _Playing(inputs, live, device)
        for event, freed in zip(self._events, self._freed, strict=True):
            if isinstance(event, _Kernel):
                playing.launch(event)
            else:
                playing.call(event)
            for base in freed:
                playing.free(base)


class _Playing:
    """The bases of one run of a trace."""

    def __init__(
        self, inputs: TraceInputs, live: Sequence[Callable[..., Any]], device: torch.device
    ) -> None:
        self._live, self._device = live, device.index
        self._bases, self._starts = dict(enumerate(inputs.bases)), [*inputs.starts]
        #: A view of a base in each dtype so far, since one more in the same is thrice as quick.
        self._retyped: dict[int, dict[torch.dtype, Tensor]] = {}

    def free(self, base: int) -> None:
        del self._bases[base]
        self._retyped.pop(base, None)

    def launch(self, kernel: _Kernel) -> None:
        function, grid, threads, shared_bytes, recorded, cluster = kernel.launch
        params, starts = bytearray(recorded), self._starts
        for place, base, offset in kernel.pointers:
            _write_address(params, place, starts[base] + offset)
        for place, base, offset, arguments in kernel.maps:
            encoded = tensor_map(starts[base] + offset, *arguments)
            params[place : place + len(encoded)] = encoded
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        driver.launch(function, grid, threads, shared_bytes, stream, bytes(params), cluster)

    def call(self, call: _Call) -> None:
        function, arguments, keywords, results = call
        if keywords:
            keywords = dict(zip(keywords, self._filled(keywords.values()), strict=True))
        function = self._live[function] if isinstance(function, int) else function
        returned = function(*self._filled(arguments), **keywords)
        if not results:
            return
        # A live function may put its result elsewhere than it did, or lay it out otherwise.
        for result, due in zip(_tensors(returned), results, strict=True):
            if due.base < len(self._starts):
                if result.data_ptr() != self._starts[due.base] + due.offset:
                    self._tensor(due).copy_(result)
                continue
            if result.stride() != due.strides:
                result = result.new_empty_strided(due.shape, due.strides).copy_(result)
            self._bases[due.base] = result
            self._starts.append(result.data_ptr())

    def _filled(self, values: Iterable[Any]) -> list[Any]:
        return [
            self._tensor(x) if type(x) is _View else self._filled(x) if type(x) is list else x
            for x in values
        ]

    def _tensor(self, view: _View) -> Tensor:
        number, offset, dtype, shape, strides, is_whole = view
        base = self._bases[number]
        if is_whole:
            return base
        first = (int(base.storage_offset()) * base.itemsize + offset) // dtype.itemsize
        if base.dtype == dtype:
            return base.as_strided(shape, strides, first)
        retyped = self._retyped.setdefault(number, {})
        if dtype in retyped:
            return retyped[dtype].as_strided(shape, strides, first)
        retyped[dtype] = base.new_empty(0, dtype=dtype)
        return retyped[dtype].set_(base.untyped_storage(), first, shape, strides)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: TraceInputs, live: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self.live = live
        self.events: list[_Kernel | _Call] = []
        self.last_uses: dict[int, int] = {}
        self._starts: list[int] = []
        self._layouts: list[tuple[object, ...]] = []
        self._bases: dict[tuple[int, int], int] = {}
        for base in inputs.bases:
            self._add_base(base)
        #: False if inputs overlap, or once the work does something that a trace cannot repeat.
        self.is_faithful = len(self._bases) == len(inputs.bases)

    def _add_base(self, tensor: Tensor) -> None:
        start, size = _span(tensor)
        # Whatever lay there has been freed.
        for other, length in list(self._bases):
            if other < start + size and start < other + length:
                del self._bases[other, length]
        self._bases[start, size] = len(self._starts)
        self._starts.append(tensor.data_ptr())
        self._layouts.append((0, tensor.dtype, tensor.shape, tensor.stride()))

    def _locate(self, address: int) -> tuple[int, int]:
        for (start, size), base in self._bases.items():
            if start <= address < start + size:
                self.last_uses[base] = len(self.events)
                return base, address - self._starts[base]
        self.is_faithful = False
        return 0, 0

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            base, offset = self._locate(value.data_ptr())
            layout = offset, value.dtype, value.shape, value.stride()
            return _View(base, *layout, self.is_faithful and layout == self._layouts[base])
        if isinstance(value, list | tuple):
            return [*map(self._described, value)]
        return value

    def add(self, variant: Variant, launch: Launch, maps: Maps) -> None:
        if not (variant.recordable and variant.params):
            self.is_faithful = False
            return
        places = variant.params.pointer_offsets
        addresses = ((at, int.from_bytes(launch.params[at : at + 8], "little")) for at in places)
        pointers = [(at, *self._locate(address)) for at, address in addresses if address]
        moved = [(at, *self._locate(address), tuple(rest)) for at, (address, *rest) in maps]
        self.events.append(_Kernel(launch, pointers, moved))

    def add_call(
        self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any], result: object
    ) -> None:
        results = _tensors(result)
        if not all(isinstance(each, Tensor) for each in results):
            self.is_faithful = False  # Python has seen a value, and may branch on it
            return
        given = [*arguments, *keywords.values()]
        known = {_span(each) for each in given if isinstance(each, Tensor)}
        fresh = [each for each in results if _span(each) not in known]
        self.is_faithful &= len({*map(_span, fresh)}) == len(fresh)
        is_op = not isinstance(function, int)
        if is_op and results and not fresh and not function._schema.is_mutable:
            return  # a view
        described = self._described(arguments), {k: self._described(v) for k, v in keywords.items()}
        for each in fresh:
            self._add_base(each)
        needed = results if fresh or not is_op else []
        self.events.append(_Call(function, *described, self._described(needed)))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_faithful:
            self.add_call(func, args, kwargs or {}, result)
        return result

    def start(self) -> None:
        recording.tape = self
        self.__enter__()

    def stop(self) -> None:
        self.__exit__(None, None, None)
        recording.tape = None


def record_trace(
    work: Callable[[], None], inputs: TraceInputs, live: Sequence[Callable[..., Any]]
) -> Trace | None:
    """Does the work. None if it read a value back, or touched a tensor that is neither an input
    nor its own. Kernels that it reaches through neither ``launch`` nor torch must be ``live``."""
    recorder = _Recorder(inputs, live)
    recorder.start()
    try:
        work()
    finally:
        recorder.stop()
    return Trace(recorder.events, recorder.last_uses) if recorder.is_faithful else None


def call_live(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls one of the ``live`` functions. A trace holds the call, and not what it does."""
    recorder = recording.tape
    if not isinstance(recorder, _Recorder):
        return function(*arguments)
    recorder.stop()
    try:
        result = function(*arguments)
    finally:
        recorder.start()
    recorder.add_call(recorder.live.index(function), arguments, {}, result)
    return result
