"""Runs a plan. After its first run, the launches between two leaves are replayed from a trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...kernels_native.runtime import Trace, TracedView, record_trace
from .graph import AttentionCall, ForeignCall, Lend, LinearCall, Op, Ref, instances, mapped
from .plan import Plan

_LEAVES = (AttentionCall, ForeignCall, Lend, LinearCall)
#: Launchers choose their paths by no coarser alignment.
_ALIGNMENT = 16


class Host(Protocol):
    """What only ComfyUI's side can do."""

    def lend(self, lend: Lend) -> Sequence[Tensor | None]:
        """Gives the layer's tensors in its form, and None for each that it does not have."""

    def give_back(self, layer: LinearCall) -> None: ...

    def call(self, target: LinearCall | AttentionCall | ForeignCall, *args: Any) -> Tensor: ...

    def poll(self) -> None:
        """Raises if the user has cancelled."""


class _Step(NamedTuple):
    op: Op
    #: What is allocated before it, and what is dropped and given back after it.
    new: list[Ref]
    freed: list[int]
    returned: list[LinearCall]
    trace: Trace | None = None


class _Memory:
    """The buffers of one run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[int, Tensor] = {}
        self.addresses: dict[int, int] = {}
        self._wholes: dict[int, Ref] = {}
        #: A view of a buffer in each dtype so far, since one more in the same is thrice as quick.
        self._typed: dict[int, dict[torch.dtype, Tensor]] = {}
        self.is_aligned = True

    def put(self, whole: Ref, tensor: Tensor) -> None:
        number = whole.buffer
        self.tensors[number], self._wholes[number] = tensor, whole
        self.addresses[number] = address = tensor.data_ptr()
        if address % _ALIGNMENT and whole.span > 1:
            self.is_aligned = False

    def allocate(self, whole: Ref) -> None:
        device = "cpu" if whole.is_elsewhere else self.device
        self.put(whole, torch.empty_strided(*whole[2:4], dtype=whole.dtype, device=device))

    def take(self, whole: Ref, tensor: Tensor) -> None:
        """Takes an op's result, which may be laid out otherwise than when it was captured."""
        if tensor.shape != whole.shape or tensor.dtype != whole.dtype:
            found, due = f"{tensor.dtype} {[*tensor.shape]}", f"{whole.dtype} {[*whole.shape]}"
            raise ValueError(f"a call gave {found}, where the capture has {due}")
        strides = tensor.stride()
        if strides != whole.strides:
            dims = zip(whole.shape, strides, whole.strides, strict=True)
            if any(size > 1 and found != due for size, found, due in dims):
                tensor = tensor.new_empty_strided(whole.shape, whole.strides).copy_(tensor)
        self.put(whole, tensor)

    def drop(self, number: int) -> None:
        del self.tensors[number]
        self._typed.pop(number, None)

    def view(self, ref: Ref) -> Tensor:
        if ref == self._wholes[ref.buffer]:
            return self.tensors[ref.buffer]
        return self.traced((ref.buffer, ref.offset * ref.dtype.itemsize, *ref[1:4]))  # type: ignore[arg-type]

    def traced(self, view: TracedView) -> Tensor:
        number, offset, dtype, shape, strides = view
        base = self.tensors[number]
        is_typed = base.dtype is dtype
        if is_typed and not offset:
            return base.as_strided(shape, strides)
        first = (int(base.storage_offset()) * base.itemsize + offset) // dtype.itemsize
        if is_typed:
            return base.as_strided(shape, strides, first)
        typed = self._typed.setdefault(number, {})
        if dtype in typed:
            return typed[dtype].as_strided(shape, strides, first)
        typed[dtype] = base.new_empty(0, dtype=dtype)
        return typed[dtype].set_(base.untyped_storage(), first, shape, strides)


def view_of(tensor: Tensor, whole: Ref, ref: Ref) -> Tensor:
    """The view ``ref`` of the buffer that ``tensor`` is the whole of."""
    if ref == whole:
        return tensor
    memory = _Memory(tensor.device)
    memory.put(whole, tensor)
    return memory.view(ref)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Runner:
    """One runner serves every block that has the plan, whatever the addresses of its tensors."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self._device = plan, device
        self._steps = [_Step(op, [], [], []) for op in plan.graph.ops]
        last, unmade = plan.last_uses, dict(plan.allocated)
        for step in self._steps:
            step.new.extend(unmade.pop(ref.buffer) for ref in step.op.refs if ref.buffer in unmade)
            if isinstance(step.op.target, Lend):
                end = max(last[ref.buffer] for ref in step.op.refs)
                self._steps[end].returned.append(step.op.target.layer)
        for number, index in last.items():
            self._steps[index].freed.append(number)
        self._recorded: list[_Step] | None = None
        #: A first run may compile, test and time kernels, which no trace should repeat.
        self._has_run = False

    def run(self, inputs: Sequence[Tensor], host: Host) -> list[Tensor]:
        memory, graph = _Memory(self._device), self.plan.graph
        for whole, tensor in zip(graph.inputs, inputs, strict=True):
            memory.put(whole, tensor)
        records = self._has_run and self._recorded is None and bool(self.plan.allocated)
        recorded = []
        for step in self._recorded or self._steps:
            op, new, freed, returned, trace = step
            for whole in new:
                memory.allocate(whole)
            if trace and memory.is_aligned:
                trace.play(memory.addresses, memory.traced, self._device)
            elif records and memory.is_aligned and not op.results:
                step = step._replace(trace=self._record(op, memory))
            else:
                self._call(op, memory, host)
            recorded.append(step)
            for number in freed:
                memory.drop(number)
            for layer in returned:
                host.give_back(layer)
        self._has_run = True
        if records:
            self._recorded = recorded
        return [memory.view(ref) for ref in graph.outputs]

    @staticmethod
    def _record(op: Op, memory: _Memory) -> Trace | None:
        args, kwargs = mapped(memory.view, Ref, (op.args, op.kwargs))
        extents = [(ref.buffer, ref.extent) for ref in op.refs]
        return record_trace(lambda: op.target(*args, **kwargs), extents, memory.addresses)

    @staticmethod
    def _call(op: Op, memory: _Memory, host: Host) -> None:
        target = op.target
        if type(target) is Lend:
            for whole, tensor in zip(op.results, host.lend(target), strict=True):
                if whole and tensor is not None:
                    memory.take(whole, tensor)
            return
        args = mapped(memory.view, Ref, op.args)
        kwargs = mapped(memory.view, Ref, op.kwargs) if op.kwargs else op.kwargs
        if type(target) in _LEAVES:
            host.poll()
            returned = host.call(target, *args)
        else:
            returned = target(*args, **kwargs)
        if op.results:
            # An op that copied its argument may not, now that the argument lies otherwise.
            given = {_storage(each) for each in instances(Tensor, (args, kwargs))}
            for whole, tensor in zip(op.results, instances(Tensor, returned), strict=True):
                if whole:
                    if type(target) is ForeignCall:
                        tensor = tensor.reshape(whole.shape).to(whole.dtype)
                    memory.take(whole, tensor.clone() if _storage(tensor) in given else tensor)
