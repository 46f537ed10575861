"""Borrows a block's weights from ComfyUI, in the forms that its plan reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_prefetch
import comfy.ops
import torch
from torch import Tensor

from ...engine.blocks import Lend, LinearCall, Ref
from ...kernels_native.tokens import Dense, LowRank, TokenOps
from ..loan import Loan
from .lora import without_side_path
from .weights import NOT_HANDED_OVER, borrow, operands

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_PREFETCH = {"prefetch_dynamic_vbars": True}


class _Group:
    """Layers that ComfyUI's prefetching takes as one module."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers

    def modules(self) -> list[Any]:
        return self.layers


class Lender:
    """Serves one call of one block. Modules are known by their place in the list."""

    def __init__(self, modules: list[Any], ops: TokenOps, low_ranks: Mapping[Any, LowRank]) -> None:
        self._modules, self._ops, self._low_ranks = modules, ops, low_ranks
        self._loans: dict[object, Loan] = {}

    def poll(self) -> None:
        comfy.ops.run_every_op()

    @contextmanager
    def lending(
        self, layers: Iterable[int], sources: Sequence[tuple[str, int, str]], is_alone: bool
    ) -> Iterator[None]:
        """Under dynamic VRAM, the layers cross the bus together, during the last block's kernels.

        That needs the buffers that they arrive in to itself, which another pack's code could take.
        """
        places = {*layers, *(place for kind, place, _ in sources if kind == "lent")}
        owns = ((each, vars(each)) for each in map(self._modules.__getitem__, sorted(places)))
        paged = [each for each, own in owns if "_v" in own and "_prefetch" not in own]
        prefetch, device, queue = comfy.model_prefetch, self._ops.device, None
        try:
            if paged and is_alone:
                queue = prefetch.make_prefetch_queue([group := _Group(paged)], device, _PREFETCH)
                prefetch.prefetch_queue_pop(queue, device, group)
            yield
        finally:
            self.give_all_back()
            if queue and isinstance(queue[0], tuple):
                prefetch.prefetch_queue_pop(queue, device, None)

    def give_back(self, layer: LinearCall) -> None:
        if loan := self._loans.pop(layer, None):
            loan.end()

    def give_all_back(self) -> None:
        """Layers only: what ``tensor`` gives needs no loan."""
        while self._loans:
            self._loans.popitem()[1].end()

    def call_layer(self, layer: LinearCall, x: Tensor) -> Tensor:
        module = self._modules[layer.number]
        return type(module).forward(module, x)

    def _cast(self, module: Any, dtype: torch.dtype) -> Loan:
        return Loan(module, device=self._ops.device, dtype=dtype, bias_dtype=dtype)

    def tensor(self, place: int, name: str, is_lent: bool, like: Ref) -> Tensor:
        """A parameter on the device. One that is lent has its LoRAs applied."""
        module = self._modules[place]
        own = vars(module)
        if is_lent and ("_v" in own or own.get("weight_function") or own.get("bias_function")):
            with self._cast(module, like.dtype) as loan:
                tensor = getattr(loan, name)
                # Once the loan ends, dynamic VRAM may evict it, or another may take its place.
                return tensor if "_prefetch" in own else tensor.clone()
        tensor = getattr(module, name)
        if isinstance(tensor, comfy.ops.QuantizedTensor):
            tensor = tensor.dequantize()
        return tensor.to(self._ops.device, like.dtype, non_blocking=True)

    def _dense(self, layer: LinearCall, overlaps: bool) -> Dense:
        module, ops = self._modules[layer.number], self._ops
        # Halo's cast from plain fp8 is three times as fast as torch's.
        stored = module.weight.dtype
        dtype = stored if stored in _FP8 and not module.weight_function else ops.dtype
        cast = {"dtype": dtype, "bias_dtype": ops.dtype, "compute_dtype": ops.dtype}
        loan = self._loans[layer] = Loan(module, device=ops.device, **cast)
        weight, bias = loan.weight, loan.bias
        if isinstance(weight, comfy.ops.QuantizedTensor):
            weight = weight.dequantize()
        elif weight.dtype in _FP8:
            ops.cast(weight, weight := torch.empty_like(weight, dtype=ops.dtype))
        elif overlaps:
            return Dense(*loan.outlasting_the_next(weight, bias))
        return Dense(weight, *loan.outlasting_the_next(bias) if overlaps else [bias])

    def lend(self, lend: Lend) -> Sequence[Tensor | None]:
        module, form = self._modules[lend.layer.number], lend.layer.form
        if not (form and form.rank):
            return *self._parameters(lend), None, None, None
        with without_side_path(module):
            return *self._parameters(lend), *self._low_ranks[module]

    def _parameters(self, lend: Lend) -> Sequence[Tensor | None]:
        layer, ops = lend.layer, self._ops
        module, form = self._modules[layer.number], layer.form
        assert form is not None
        if not isinstance(module, comfy.ops.CastWeightBiasOp):
            lent = Dense(module.weight, module.bias)
        elif form.scales and not form.is_converted:
            loan = self._loans[layer] = borrow(module, ops.dtype, ops.device)
            if (found := operands(module, loan, ops.device)) is None:
                raise ValueError(NOT_HANDED_OVER)
            weight, scale, bias = (
                loan.outlasting_the_next(*found[:3]) if lend.overlaps else found[:3]
            )
            given = None if form.input_scale is None else found.input_scale
            input_scale = None if given is None else given.float().reshape(())
            return weight, bias, scale.float().reshape(-1), input_scale
        else:
            lent = self._dense(layer, lend.overlaps and not form.is_converted)
        if not form.is_converted:
            return lent.weight, lent.bias, None, None
        converted = ops.to_int8(
            Dense(lent.weight, None if lent.bias is None else lent.bias.clone())
        )
        self.give_back(layer)
        return converted.weight, converted.bias, converted.scale, None
