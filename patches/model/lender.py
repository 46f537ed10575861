"""Borrows a block's weights from ComfyUI, in the forms that its plan reads.

A weight that is in VRAM is read where it lies. Any other is a ``Loan``.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import comfy.model_prefetch
import comfy.ops
import torch
from comfy_aimdo import model_vbar
from torch import Tensor

from ...engine.blocks import LayerForm, Lend, LinearCall, Ref
from ...kernels_native.tokens import Dense, LowRank, TokenOps
from ..loan import Loan, forget_failed_loan
from .lora import without_side_path
from .weights import NOT_HANDED_OVER, PLAIN_FP8, borrow

_PREFETCH = {"prefetch_dynamic_vbars": True}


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


def _is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype is dtype


class Lender:
    """Serves one call of one block. Modules are known by their place in the list."""

    def __init__(self, modules: list[Any], ops: TokenOps, low_ranks: Mapping[Any, LowRank]) -> None:
        self._modules, self._ops, self._low_ranks = modules, ops, low_ranks
        self._loans: dict[int, Loan] = {}
        #: The modules that dynamic VRAM has whole in VRAM, and may not evict meanwhile.
        self._pinned: set[int] = set()

    def poll(self) -> None:
        comfy.ops.run_every_op()

    def _pin(self, place: int, own: dict[str, Any]) -> bool:
        known = own.get("_v_signature")
        if known is None or (signature := model_vbar.vbar_fault(own["_v"])) is None:
            return False
        if model_vbar.vbar_signature_compare(signature, known):
            self._pinned.add(place)
            return True
        model_vbar.vbar_unpin(own["_v"])
        return False

    @contextmanager
    def lending(self, places: Iterable[int], is_alone: bool) -> Iterator[None]:
        """Under dynamic VRAM, the layers that are not in VRAM cross the bus together, during the
        last block's kernels. They do so only if no other pack's code can take their buffers."""
        prefetch, device, queue = comfy.model_prefetch, self._ops.device, None
        group = _Group([])
        try:
            for place in places:
                own = vars(self._modules[place])
                if "_v" in own and "_prefetch" not in own and not self._pin(place, own):
                    group.layers.append(self._modules[place])
            if group.layers and is_alone:
                queue = prefetch.make_prefetch_queue([group], device, _PREFETCH)
                prefetch.prefetch_queue_pop(queue, device, group)
            yield
        finally:
            self.give_all_back()
            while self._pinned:
                model_vbar.vbar_unpin(self._modules[self._pinned.pop()]._v)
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
        try:
            with _repeatable(module):
                return type(module).forward(module, x)
        except Exception:
            forget_failed_loan(module, was_prefetched)
            raise

    def _in_vram(self, place: int, has_side_path: bool = False) -> tuple[Any, Any] | None:
        """The weight and the bias as ComfyUI holds them, if a loan would only cast them."""
        own = vars(self._modules[place])
        if own.get("bias_function") or (own.get("weight_function") and not has_side_path):
            return None
        if "_v" in own:
            is_there = place in self._pinned or own.get("_prefetch", {}).get("resident")
            return (own["_v_weight"], own["_v_bias"]) if is_there and "_v_weight" in own else None
        weight, bias = map(own["_parameters"].get, ("weight", "bias"))
        device = self._ops.device
        is_there = weight is not None and getattr(weight, "_qdata", weight).device == device
        return (weight, bias) if is_there and (bias is None or bias.device == device) else None

    def tensor(self, place: int, name: str, is_lent: bool, like: Ref, is_kept: bool) -> Tensor:
        """A parameter on the device. One that is lent has its LoRAs applied, and is valid only
        within ``lending`` unless it is kept."""
        module, device = self._modules[place], self._ops.device
        if not is_lent:
            tensor = getattr(module, name)
        elif (found := self._in_vram(place)) and not (is_kept and "_v" in vars(module)):
            tensor = found[name == "bias"]
        else:
            cast = {"device": device, "dtype": like.dtype, "bias_dtype": like.dtype}
            with _repeatable(module), Loan(module, **cast) as loan:
                tensor = getattr(loan, name).clone()
        if _is_plain(tensor, like.dtype) and tensor.device == device:
            return tensor
        if isinstance(tensor, comfy.ops.QuantizedTensor):
            tensor = tensor.dequantize()
        return tensor.to(device, like.dtype, non_blocking=True)

    def _borrowed(self, lend: Lend, form: LayerForm) -> tuple[Any, Any, Loan]:
        module, ops = self._modules[lend.layer.number], self._ops
        if not isinstance(module, comfy.ops.CastWeightBiasOp):
            raise ValueError("a layer of torch's own is not on the device")
        with without_side_path(module) if form.rank else nullcontext(), _repeatable(module):
            if form.scales and not form.is_converted:
                loan = borrow(module, ops.dtype, ops.device)
            else:
                is_cast_here = module.weight.dtype in PLAIN_FP8 and not module.weight_function
                dtype = module.weight.dtype if is_cast_here else ops.dtype
                cast = {"dtype": dtype, "bias_dtype": ops.dtype, "compute_dtype": ops.dtype}
                loan = Loan(module, device=ops.device, **cast)
        self._loans[lend.layer.number] = loan
        return loan.weight, loan.bias, loan

    def lend(self, lend: Lend) -> Sequence[Tensor | None]:
        layer, ops, loan = lend.layer, self._ops, None
        module, form = self._modules[layer.number], layer.form
        assert form is not None
        if found := self._in_vram(layer.number, form.rank > 0):
            weight, bias = found
        else:
            weight, bias, loan = self._borrowed(lend, form)
        if bias is not None and bias.dtype != ops.dtype:
            bias = bias.to(ops.dtype)
        scale = input_scale = None
        if form.scales and not form.is_converted:
            if not isinstance(weight, comfy.ops.QuantizedTensor):
                raise ValueError(NOT_HANDED_OVER)
            weight, scale = (
                weight._qdata,
                weight._params.scale.to(ops.device, torch.float32).view(-1),
            )
            if form.input_scale is not None:
                input_scale = module.input_scale.to(ops.device, torch.float32, non_blocking=True)
                input_scale = input_scale.view(())
        elif form.stored is None and not _is_plain(weight, ops.dtype):
            weight = self._in_16_bits(weight)
        if form.is_converted:
            weight, scale, bias = ops.to_int8(Dense(weight, bias))[:3]
        if loan and lend.overlaps:
            weight, scale, bias = loan.outlasting_the_next(weight, scale, bias)
        return (
            weight,
            bias,
            scale,
            input_scale,
            *(self._low_ranks[module] if form.rank else [None] * 3),
        )

    def _in_16_bits(self, weight: Any) -> Tensor:
        ops = self._ops
        if isinstance(weight, comfy.ops.QuantizedTensor):
            return weight.to(dtype=ops.dtype).dequantize()
        if weight.dtype not in PLAIN_FP8:
            return weight.to(ops.dtype)
        # This cast is three times as fast as torch's.
        ops.cast(weight, out := torch.empty_like(weight, dtype=ops.dtype))
        return out
