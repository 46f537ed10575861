"""Borrows a block's weights from ComfyUI, in the forms that its plan reads.

A weight that is resident or streamed comes from the sampling's ``Supply``. Any other is a ``Loan``.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import comfy.model_prefetch
import comfy.ops
import torch
from torch import Tensor

from ...engine.blocks import Lend, LinearCall, Ref, Runner
from ...kernels_native.tokens import TokenOps
from ..loan import Loan, forget_failed_loan
from .lora import side_path_of, without_side_path
from .operands import gguf, is_plain, lent_tensors, loan_for
from .supply import PREFETCH, Delivery, Order, Supply, is_as_stored


class _Group:
    """Layers that ComfyUI's prefetching takes as one module."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers

    def modules(self) -> list[Any]:
        return self.layers


@contextmanager
def _repeatable(module: Any) -> Iterator[None]:
    """ComfyUI merges a prefetched layer's LoRAs in place, at each loan. So it is given a copy."""
    own = vars(module)
    state = own.get("_prefetch")
    is_merged_in_place = own.get("bias_lowvram_function") or (
        own.get("weight_lowvram_function")
        and not isinstance(module.weight, comfy.ops.QuantizedTensor)
    )
    if not (state and is_merged_in_place) or state["signature"] is not None:
        yield
        return
    own["_prefetch"] = state | {"xfer_dest": state["xfer_dest"].clone()}
    try:
        yield
    finally:
        own["_prefetch"] = state


class Lender:
    """Serves one call of one block. Modules are known by their place in the list."""

    _order: Order
    _delivery: Delivery

    def __init__(self, modules: list[Any], ops: TokenOps, supply: Supply) -> None:
        self._modules, self._ops, self._supply = modules, ops, supply
        self._loans: dict[int, Loan] = {}
        #: Within ``lending``, this is equal from call to call exactly when ``lend`` gives the same
        #: memory. It is None if ``lend`` has anything to transfer or convert.
        self.binding: Hashable | None = None

    @property
    def streams(self) -> bool:
        """Whether any of what is being lent crosses the bus on every call."""
        return self._order.size > 0

    def poll(self) -> None:
        comfy.ops.run_every_op()

    @contextmanager
    def lending(self, places: Iterable[int], runner: Runner, is_alone: bool) -> Iterator[None]:
        """Within it, the runner's kernels may read these modules' weights. ``is_alone`` says that
        no other pack's code runs meanwhile."""
        supply = self._supply
        try:
            self._order, self._delivery = supply.begin(self._modules, places, runner)
            if self._delivery.binding:
                self._bind(runner.lends)
            with self._prefetching(is_alone) if self._order.left else nullcontext():
                yield
        except BaseException:
            # Stock finishes the sampling, and may need the memory.
            supply.close()
            raise
        finally:
            self.binding = None
            vars(self).pop("_delivery", None)
            self.give_all_back()
            supply.end()

    def _bind(self, lends: list[Lend]) -> None:
        """Biases in another dtype are cast together, each to a place that it keeps."""
        order, dtype = self._order, self._ops.dtype
        if is_new := order.lends_views is None:
            for module in (self._modules[each.layer.number] for each in lends):
                bias = None if module in order.merged else self._stored(module)[1]
                if bias is not None and bias.is_floating_point() and bias.dtype != dtype:
                    order.biases[module] = self._supply.room_for_bias(module, bias, dtype)
        if order.biases:
            biases = [self._stored(module)[1] for module in order.biases]
            torch._foreach_copy_([*order.biases.values()], biases)
        if is_new:
            pairs = (
                x for each in lends for x in zip(self.lend(each), self.lend(each), strict=True)
            )
            order.lends_views = all(a is b or a.data_ptr() == b.data_ptr() for a, b in pairs)  # type: ignore[union-attr]
        if order.lends_views:
            self.binding = self._delivery.binding, *map(Tensor.data_ptr, order.biases.values())

    def _stored(self, module: Any) -> Sequence[Any]:
        return self._delivery.weights.get(module) or Order.in_place(module)

    @contextmanager
    def _prefetching(self, is_alone: bool) -> Iterator[None]:
        """The paged layers that are left to ComfyUI cross the bus together too, unless another
        transfer of ComfyUI's could take their buffer meanwhile. Another pack's code may make one,
        and so does a streamed layer where its own code runs, as in a plan's check."""
        prefetch, device, queue = comfy.model_prefetch, self._ops.device, None
        left = self._order.left
        group = _Group(
            [each for each in left if "_v" in vars(each) and "_prefetch" not in vars(each)]
        )
        try:
            if group.layers and is_alone and not self._order.paged:
                queue = prefetch.make_prefetch_queue([group], device, {PREFETCH: True})
                prefetch.prefetch_queue_pop(queue, device, group)
            yield
        finally:
            self.give_all_back()
            if queue:
                if queue[0] is group:  # the transfer failed, and has marked some of the layers
                    queue[0] = None, (group, group.layers)
                prefetch.prefetch_queue_pop(queue, device, None)

    def give_back(self, layer: LinearCall) -> None:
        if self._loans and (loan := self._loans.pop(layer.number, None)):
            loan.end()

    def give_all_back(self) -> None:
        while self._loans:
            self._loans.popitem()[1].end()

    def call_layer(self, layer: LinearCall, x: Tensor) -> Tensor:
        module = self._modules[layer.number]
        was_prefetched = "_prefetch" in vars(module)
        forward = partial(type(module).forward, module)
        try:
            with _repeatable(module):
                return self._supply.run_alone(module, x, forward, is_kept=False)
        except Exception:
            forget_failed_loan(module, was_prefetched)
            raise

    def _in_vram(self, module: Any, has_side_path: bool = False) -> Sequence[Any] | None:
        """The weight and the bias as ComfyUI holds them, if a loan would only cast them."""
        if not is_as_stored(module, has_side_path):
            return None
        own = vars(module)
        is_prefetched = (
            own.get("_prefetch", {}).get("resident") and own.get("_v_weight") is not None
        )
        if is_prefetched:
            return Order.in_place(module)
        return self._order.parameters(module, self._delivery)

    def tensor(self, place: int, name: str, is_lent: bool, like: Ref, is_kept: bool) -> Tensor:
        """A parameter on the device. One that is lent has its LoRAs applied, and is valid only
        within ``lending`` unless it is kept."""
        module, device = self._modules[place], self._ops.device
        # A block that reads a layer's weight itself would see a LoRA that was merged into it.
        if not is_lent and not (name in ("weight", "bias") and side_path_of(module)):
            tensor = self._supply.mirrors.of(module, name)
        elif found := self._in_vram(module):
            tensor = found[name == "bias"]
            if is_kept and ("_v" in vars(module) or module not in self._order.resident):
                tensor = tensor.clone()
        else:
            cast = {"device": device, "dtype": like.dtype, "bias_dtype": like.dtype}
            with _repeatable(module), Loan(module, **cast) as loan:
                tensor = getattr(loan, name).clone()
        if is_plain(tensor, like.dtype) and tensor.device == device:
            return tensor
        if isinstance(tensor, comfy.ops.QuantizedTensor):
            tensor = tensor.dequantize()
        return gguf.plain(tensor).to(device, like.dtype, non_blocking=True)

    def held(self, place: int, name: str, like: Ref) -> Tensor:
        """As ``tensor`` gives a lent one, but not cast if it lies in VRAM in another dtype."""
        found = self._in_vram(self._modules[place])
        if found and is_plain(tensor := found[name == "bias"], tensor.dtype):
            return tensor
        return self.tensor(place, name, True, like, False)

    def lend(self, lend: Lend) -> Sequence[Tensor | None]:
        layer, ops, loan = lend.layer, self._ops, None
        module, form = self._modules[layer.number], layer.form
        assert form is not None
        if found := self._in_vram(module, form.rank > 0):
            weight, bias = found[0], self._order.biases.get(module, found[1])
        else:
            with without_side_path(module) if form.rank else nullcontext(), _repeatable(module):
                loan = self._loans[layer.number] = loan_for(module, form, ops)
            weight, bias = loan.weight, loan.bias
        bias = self._order.merged.get(module, bias)
        tensors = lent_tensors(module, form, weight, bias, ops)
        if loan and lend.overlaps:
            tensors = loan.outlasting_the_next(*tensors)
        return (*tensors, *(self._delivery.low_ranks[module] if form.rank else [None] * 3))
