"""The orders, the bus and the factors of one sampling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import comfy.memory_management
import torch
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key, copy_nested_dicts
from torch import Tensor

from ....engine.blocks import Runner
from ....kernels_native.tokens import TokenOps
from ...memory import allocation_graph
from ..lora import side_path_of
from . import homes, pages, pins
from .bus import Bus, Slot
from .factors import Factors
from .mirrors import Mirrors
from .orders import Delivery, Order

Options = dict[str, Any]
#: The option by which a model has ComfyUI prefetch its blocks.
PREFETCH = "prefetch_dynamic_vbars"
#: A class with less than this share of the blocks may be a side branch that never runs.
_MAIN_SHARE = 0.2


def _without_prefetching(executor: Any, *args: Any, **kwargs: Any) -> Any:
    for each in (*args, *kwargs.values()):
        if isinstance(each, dict) and PREFETCH in each:
            each[PREFETCH] = False
    return executor(*args, **kwargs)


class Supply:
    """It serves one order at a time, from ``begin`` to ``end``."""

    def __init__(self, layers: Sequence[Any], blocks: Collection[Any], ops: TokenOps) -> None:
        """The factors of these layers' side paths are made at once, while the pins of these blocks
        begin to be filled."""
        self.bus, self.mirrors = Bus(ops.device), Mirrors(ops.device)
        counts = Counter(map(type, blocks))
        main = [each for each in blocks if counts[type(each)] >= _MAIN_SHARE * len(blocks)]
        paged = [x for block in main for x in block.modules() if "_v" in vars(x)]
        unpinned = [x for x in paged if not (pins.is_pinned(x) or pages.are_shared(x))]
        if unpinned:
            paths = filter(None, map(side_path_of, layers))
            factors = sum(path.nbytes for path in paths if path.is_resident)
            top = pages.likely_top(unpinned[0], ops.device) - factors
            self.bus.pinner.expect({x: y for x in unpinned if (y := homes.contents(x))}, top)
        with self.bus.pinner.running(streamed=True, resident=False):
            self.factors = Factors(layers, ops, self.bus)
        self._orders: dict[tuple[tuple[Any, ...], Runner], Order] = {}
        self._biases: dict[Any, Tensor] = {}
        self._locked: list[pages.Span] = []
        self._ceiling = pages.Ceiling(ops.device)
        self._slot: Slot | None = None
        #: The orders that have streamed in this call of the model.
        self._streamed: list[Order] = []

    def for_call(self, options: Options, is_fused: bool, failure: str | None) -> Options:
        """Returns the options for a call of the model. Some models have ComfyUI prefetch each
        block, layer by layer, which would leave nothing to be streamed from here."""
        self.bus.restart()
        self._streamed.clear()
        if failure:
            self.close()
        elif is_fused and comfy.memory_management.aimdo_enabled:
            options = options | {"wrappers": copy_nested_dicts(options.get("wrappers", {}))}
            add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "halo", _without_prefetching, options)
        return options

    def end_call(self) -> None:
        """Keeps the bus busy between two calls of the model, with the next call's first blocks.
        One goes now. The other waits for that call's first layer, since ComfyUI's copy of the
        prompt comes before that, holds up the CPU, and would queue behind it."""
        self.bus.expect(self._streamed)
        self.bus.send_ahead()

    def begin(
        self, block: Sequence[Any], places: Iterable[int], runner: Runner
    ) -> tuple[Order, Delivery]:
        """Later kernels may read the weights of a block's modules at these places. Nothing evicts
        them until ``end``."""
        modules, bus = (*map(block.__getitem__, places),), self.bus
        key = modules, runner
        bus.pinner.resume()
        order = self._orders.get(key)
        if order is None or not order.renew(self._locked):
            pages.unlock(self._locked)
            bus.forget(self._orders.pop(key, None))
            lent = [block[each.layer.number] for each in runner.lends]
            called = {block[each.number] for each in runner.called}
            order = Order(modules, lent, called, self.factors, bus, self._ceiling, self._locked)
            self._orders[key] = order
        for module in order.left:
            self.before_loan(module)
        delivery = order.delivery
        if order.size:
            self._slot = bus.take(order.size)
            self._streamed.append(order)
            delivery = order.send(self._slot, bus)
        elif order.has_loaded:
            bus.before_kernels()
        return order, delivery

    def before_loan(self, module: Any) -> None:
        """Where RAM is short, ComfyUI fills a layer's new pin at once, though it may have taken it
        from a layer whose copy still waits for its slot."""
        own = vars(module)
        if "_v" in own and own.get("_v_signature") is None and homes.pin_of(module) is None:
            self.bus.pinner.wait([module], streams=False)
            if not pins.is_pinned(module):
                self.bus.drain()

    def run_alone(
        self, layer: Any, x: Tensor, forward: Callable[[Tensor], Tensor], is_kept: bool
    ) -> Tensor:
        """Runs a layer's own ``forward``, with its side path."""
        self.bus.send_ahead()
        self.before_loan(layer)
        return self.factors.around(layer, x, forward, is_kept)

    def room_for_bias(self, module: Any, bias: Tensor, dtype: torch.dtype) -> Tensor:
        if module not in self._biases:
            with allocation_graph.paused():
                self._biases[module] = torch.empty(bias.size(), dtype=dtype, device=bias.device)
        return self._biases[module]

    def end(self) -> None:
        if self._slot is not None:
            self._slot.release()
            self._slot = None
        pages.unlock(self._locked)

    def close(self) -> None:
        """Gives back all memory. No plan with a side path can run afterwards."""
        self.bus.close()
        self.factors.close()
        self._orders.clear()
        self._streamed.clear()
        self._biases.clear()
        self.mirrors.clear()
