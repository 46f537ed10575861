"""Halo's part in one sampling of one model: which methods stand in, and what they share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.model_prefetch
import torch
from comfy.patcher_extension import copy_nested_dicts
from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS
from torch import nn

from ...engine.blocks import Lend
from ...kernels_native import settings
from ...kernels_native.dispatch import slower_than_stock
from ...kernels_native.linear import FP8
from ...kernels_native.tokens import TokenOps, select_tokens, set_up_ahead
from ..guards import pack_of
from . import attention
from .blocks import count_linears, entry_points, find_blocks, is_compiled
from .capture import (
    Captures,
    Classes,
    Replayer,
    Settings,
    StartAgain,
    graphs_for,
    has_own,
    is_linear,
)
from .failures import NO_ROOM, with_room
from .operands import TRAINING
from .precision import Precision
from .report import REPLACED, BlockEntry, ModelReport, Options, Path, Work, count
from .stand_ins import BlockForward, LayerForward, Method, installed
from .supply import Supply

ROOT = "diffusion_model"
#: Each start leaves one more kind of block to its own code.
_MOST_STARTS = 4
#: With less of the blocks' work in plans, a model keeps its own prefetching of whole blocks.
_FUSED_SHARE = 0.9
#: By ComfyUI's model, which all clones of a patcher share.
_captures: weakref.WeakKeyDictionary[nn.Module, Captures] = weakref.WeakKeyDictionary()


def token_ops(
    device: torch.device, dtype: torch.dtype, report: ModelReport, options: Options
) -> tuple[TokenOps | None, str | None]:
    """The ops for a model's blocks, and the fallback reason if none of them can be fused."""
    kinds = {entry.kernels.split()[0] for entry in report.entries.values() if entry.kernels}
    kinds |= {"int8"} if options.convert_to_int8 else set()
    weights = tuple(each for name, each in (("int8", torch.int8), ("fp8", FP8)) if name in kinds)
    if (ops := with_room(device, lambda: select_tokens(device, dtype, weights))) is None:
        return None, NO_ROOM
    if not options.tile_feed_forward:
        return ops, "tile_feed_forward is off"
    return ops, ops.reason if slower_than_stock(ops.is_native) else None


def _input_scales(layers: list[Any]) -> dict[nn.Module, float]:
    """Read together, since each read from the card waits for it."""
    scaled = [layer for layer in layers if getattr(layer, "input_scale", None) is not None]
    found: dict[nn.Module, float] = {}
    for device in {layer.input_scale.device for layer in scaled}:
        own = [layer for layer in scaled if layer.input_scale.device == device]
        values = torch.stack([layer.input_scale.reshape(()) for layer in own]).tolist()
        found |= dict(zip(own, values, strict=True))
    return found


class Sampling:
    def __init__(
        self,
        model: Any,
        device: torch.device,
        options: Options,
        report: ModelReport,
        is_brief: bool,
        roomy: set[Hashable],
    ) -> None:
        self.report, self.weakly = report, weakref.proxy(self)
        self.captures = _captures.setdefault(model, Captures())
        root = getattr(model, ROOT)
        patcher_options = getattr(model.current_patcher, "model_options", {})
        self.is_compiled = TORCH_COMPILE_KWARGS in patcher_options or is_compiled(root)
        root = getattr(root, "_orig_mod", root)
        self._names = {
            module: f"{ROOT}.{name}".replace("._orig_mod", "")
            for name, module in root.named_modules()
        }
        self._choosers = [m.comfy_attention for m in self._names if "comfy_attention" in m._modules]
        self.is_compiled |= any(map(is_compiled, self._names))

        report.begin()
        self.precision = Precision(
            options.precision, report.precision, lambda: report.is_wholly_fused, roomy
        )
        line = report.attention
        line.fallback_reason = attention.fallback_reason(options.attention, device)
        self._attention = (
            None
            if line.fallback_reason
            else attention.Attention(options.attention, line, self.precision)
        )
        if self._attention:
            set_up_ahead(device, model.get_dtype_inference())
        ops, self._reason = token_ops(device, model.get_dtype_inference(), report, options)
        if self.is_compiled:
            self._reason = "torch.compile traces the model"
        layers = [*filter(is_linear, self._names)]
        entries = {layer: report.entries.get(self._names[layer]) for layer in layers}
        outrun = {layer for layer, entry in entries.items() if entry and entry.is_outrun}
        conversion = options.convert_to_int8, bool(report.entries)
        is_dynamic = bool(model.current_patcher and model.current_patcher.is_dynamic())
        self._graphs = None if is_brief else graphs_for(device, is_dynamic)
        blocks = dict(find_blocks(root))
        self._supply: Supply | None = None
        if ops:
            supply = Supply((), (), ops) if self._reason else Supply(layers, blocks.values(), ops)
            self._supply = supply
            if missing := supply.factors.missing:
                why = "merged on every call instead, for want of RAM or of a GEMM that takes them"
                report.loras = [*report.loras, f"LoRAs on {count(missing, 'layer')}: {why}"]
            self.settings = Settings(
                ops,
                Classes(),
                supply,
                self._attention,
                *conversion,
                outrun,
                _input_scales(layers),
                precision=self.precision,
                fuses_all=bool(settings.backend() or supply.factors.low_ranks),
                graphs=self._graphs,
            )
        #: The work of the calls that gain nothing, by the module's class and its input's shape.
        self.gainless: dict[tuple[type, Any], int] = {}
        self._inside: dict[tuple[nn.Module, bool], list[Method]] = {}
        self._noted: dict[BlockEntry, list[Any]] = {}

        report.blocks = {
            f"{ROOT}.{n}": BlockEntry(type(b).__name__, self._reason) for n, b in blocks.items()
        }
        self._blocks = (
            {} if self._reason else {b: report.blocks[f"{ROOT}.{n}"] for n, b in blocks.items()}
        )
        self._methods = [*self._top(root)] if ops else []

    def _layer(self, module: nn.Module, work: Work) -> Iterator[Method]:
        entry = self.report.entries.get(self._names.get(module, ""))
        if not self._reason or (entry and entry.kernels):
            yield LayerForward(module, entry, self, work)

    def _block(self, module: nn.Module, entry: BlockEntry) -> Iterator[Method]:
        return (BlockForward(module, name, entry, self) for name in entry_points(module))

    def _top(self, module: nn.Module) -> Iterator[Method]:
        for child in module.children():
            if child in self._blocks:
                yield from self._block(child, self._blocks[child])
            else:
                yield from (
                    self._layer(child, self.report.outside)
                    if is_linear(child)
                    else self._top(child)
                )

    def _parts(self, module: nn.Module, has_blocks: bool) -> Iterator[Method]:
        has_blocks = has_blocks and not self.report.block_failure
        for child in module.children():
            if is_linear(child):
                yield from self._layer(child, self.report.inside)
            elif has_blocks and count_linears(child) > 1 and entry_points(child):
                yield from self._block(child, BlockEntry(type(child).__name__))
            else:
                yield from self._parts(child, has_blocks)

    def inside(self, module: nn.Module, has_blocks: bool = True) -> list[Method]:
        """What stands in within a module whose own Python runs."""
        if (key := (module, has_blocks)) not in self._inside:
            self._inside[key] = [*self._parts(*key)]
        return self._inside[key]

    def fallback_reason(self) -> str | None:
        return TRAINING if torch.is_grad_enabled() else None

    def note(self, entry: BlockEntry, replayer: Replayer) -> None:
        """Reports a call that has been replayed."""
        report, plans = self.report, replayer.plans
        for planned in plans:
            report.inside.total += planned.work
            report.inside.fused += planned.fused.plan.fused_work
        entry.fallback_reason, entry.has_run = None, True
        if self._noted.get(entry) == plans:
            return
        self._noted[entry], structure = plans, replayer.structure
        entry.describe(replayer.segments, plans)
        for planned in plans:
            report.note_peak(*planned.peaks)
            for op in planned.fused.plan.graph.ops:
                if isinstance(op.target, Lend) and (form := op.target.layer.form):
                    name = self._names.get(structure.modules[op.target.layer.number], "")
                    if layer := report.entries.get(name):
                        layer.ran = Path.fused(layer.kernels, form)

    def call(self, apply: Callable[[Any, dict[str, Any]], Any], control: Any, options: Any) -> Any:
        """Calls the model, which ``apply`` does with a ControlNet's outputs and the options."""
        line = self.report.attention
        if self._attention and attention.SLOT in options:
            line.left = attention.BY_A_NODE
        elif self._attention and any(each.function is not None for each in self._choosers):
            line.left = attention.BY_CHECKPOINT
        elif self._attention:
            options = options | {attention.SLOT: self._attention}
        # The blocks that other packs have given a forward still have Halo within them.
        others = [block for block in self._blocks if has_own(block, "forward")]
        for block in others:
            entry = self._blocks[block]
            entry.fallback_reason = f"it runs forward of {pack_of(block.forward)}"
        pinning: AbstractContextManager[None] = nullcontext()
        if self._supply:
            work = self.report.inside
            is_fused = self._blocks and not others and work.fused >= _FUSED_SHARE * work.total
            options = self._supply.for_call(options, bool(is_fused), self.report.block_failure)
            pinning = self._supply.bus.pinner.running(bool(is_fused), bool(is_fused))
        methods = [*self._methods, *(each for b in others for each in self.inside(b))]
        with pinning, installed(methods):
            for _ in range(_MOST_STARTS):
                # A U-Net takes the ControlNet's outputs out of their lists as it goes.
                spare = control and copy_nested_dicts(control)
                try:
                    result = apply(control, options)
                except StartAgain:
                    control = spare
                    # The allocation graph must be given up while the failed call's tensors live.
                    comfy.model_prefetch.cleanup_prefetch_queues()
                else:
                    if self._supply:
                        self._supply.end_call()
                    return result
            self.give_up("its blocks go another way on every call")
            return apply(control, options)

    def give_up(self, reason: str) -> None:
        """Leaves the rest of the sampling to the blocks' own code, which may need the memory."""
        self.report.block_failure = reason
        if self._graphs:
            self._graphs.close()

    def end(self) -> None:
        self.captures.end_sampling()
        if graphs := self._graphs:
            self.report.graphs, self.report.graph_bytes = graphs.summary, graphs.peak_bytes
            graphs.close()
        if self._supply:
            self._supply.close()
        for module, name in self._names.items():
            entry = self.report.entries.get(name)
            if entry and entry.kernels and not entry.ran and has_own(module, "forward"):
                entry.ran = REPLACED
