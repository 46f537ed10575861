"""The forward that stands in for a transformer block's, and when it steps aside."""

from __future__ import annotations

import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ....kernels_native.dispatch import slower_than_stock
from ....kernels_native.linear import FP8
from ....kernels_native.tokens import CONVERTED_GROUP, TokenOps, select_tokens
from ...fingerprint import Watch
from ...loan import is_on
from ...overrides import StandIn, override
from ..attention import BY_CHECKPOINT, SLOT, Attention, is_chosen_by_checkpoint
from ..failures import NO_ROOM, failure, with_room
from ..forwards import LayerForward
from ..race import MARGIN, is_timed, time_ratio
from ..recognition import is_linear
from ..report import STOCK_IS_FASTER, AttentionLine, BlockEntry, Entry, ModelReport, Path, stock
from ..weights import FULL_PRECISION, TRAINING, format_obstacle, is_training
from .check import functions_beside, verdict
from .lender import Lender
from .readers import reader_of
from .replay import Traces
from .spec import Declined
from .steps import Steps

#: ComfyUI's classes whose unquantized layers are a plain GEMM. Its others have faster kernels.
_PLAIN_LAYERS = ("disable_weight_init.Linear", "manual_cast.Linear", "MixedPrecisionOps.Linear")
#: A layer with fewer inputs or outputs gains too little from int8.
_CONVERTED_CHANNELS = 1024
#: More keep any card busy for longer than their launches take.
_TIMED_TOKENS = 24_000
#: Of stock's time. Repeating one block flatters the side with more Python, which stays in cache.
_CLEAR_GAIN = 0.95
_CONVERTED = Path("int8, converted on each call", is_fused=True)
#: ComfyUI's loops over blocks that keep no earlier result, and whether they keep their first input.
_LOOPS = {"WanModel.forward_orig": False, "VaceWanModel.forward_orig": True}


@dataclass(eq=False)
class Shared:
    """What a model's fused blocks have in common."""

    convert_to_int8: bool
    report: ModelReport
    #: The stream that the last block handed straight back to one of ComfyUI's loops.
    last_result: Callable[[], Tensor | None] | None = None
    traces: Traces = field(default_factory=Traces)


def _layer_obstacle(layer: Any) -> str | None:
    if getattr(layer, "quant_format", None) is None:
        is_plain = type(layer).__qualname__.endswith(_PLAIN_LAYERS)
        return None if is_plain else f"its layers are {type(layer).__qualname__}"
    if layer.layout_type is None:
        return FULL_PRECISION
    is_dequantized = layer._full_precision_mm and layer.quant_format.startswith("float8")
    if is_dequantized and getattr(layer, "pre_quant_scale", None) is None:
        return None
    return format_obstacle(layer)


def _parts_obstacle(parts: list[Any]) -> str | None:
    if is_chosen_by_checkpoint(parts):
        return BY_CHECKPOINT
    return next(filter(None, map(_layer_obstacle, filter(is_linear, parts))), None)


def _is_convertible(layer: Any, shared: Shared) -> bool:
    # In a quantized checkpoint, a 16-bit layer is one that its author chose to keep so.
    is_kept = bool(shared.report.entries) and getattr(layer, "quant_format", None) is None
    return (
        not (is_kept or getattr(layer, "_full_precision_mm_config", False))
        and min(layer.in_features, layer.out_features) >= _CONVERTED_CHANNELS
        and layer.in_features % CONVERTED_GROUP == 0
    )


class _Reading:
    """What holds for as long as the block's fingerprint does."""

    run: Callable[..., Any]
    linears: list[nn.Module]
    #: For an fp8 layer, the first that has an equal input scale.
    peers: dict[nn.Module, nn.Module]
    convertible: set[nn.Module]
    functions: list[int]


def _objection(reading: _Reading, shared: Shared, block: nn.Module) -> str | None:
    modules, reader = dict(block.named_modules()), reader_of(block)
    if reader is None:
        return "another node has changed the block's class"
    if reason := override(modules, "forward") or _parts_obstacle([*modules.values()]):
        return reason
    if isinstance(found := verdict(reader, block), str):
        return found
    layers: list[Any] = [*filter(is_linear, modules.values())]
    scaled = [layer for layer in layers if getattr(layer, "input_scale", None) is not None]
    firsts: dict[float, nn.Module] = {}
    reading.run, reading.linears, reading.functions = found, layers, functions_beside(block)
    reading.peers = {layer: firsts.setdefault(float(layer.input_scale), layer) for layer in scaled}
    converted = layers if shared.convert_to_int8 else []
    reading.convertible = {layer for layer in converted if _is_convertible(layer, shared)}
    return None


@cache
def _keywords(run: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(run).parameters.values())[2:]
    return [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]


def _calling_loop() -> str | None:
    """The name of ComfyUI's loop, if that called the block with no hook or wrapper between."""
    frame: Any = sys._getframe(2)
    for name in ("_call_impl", "_wrapped_call_impl"):
        if frame is None or frame.f_code.co_name != name:
            return None
        frame = frame.f_back
    if frame is None or not frame.f_globals.get("__name__", "").startswith("comfy.ldm."):
        return None
    for name in _LOOPS:
        owner, method = name.split(".")
        function = getattr(frame.f_globals.get(owner), method, None)
        if getattr(function, "__code__", None) is frame.f_code:
            return name
    return None


class FusedForward(StandIn):
    def __init__(
        self,
        name: str,
        module: nn.Module,
        layers: Mapping[str, LayerForward],
        entry: BlockEntry,
        shared: Shared,
    ) -> None:
        self.name, self.module, self._entry, self._shared = name, module, entry, shared
        self._layers = {layer.module: layer for layer in layers.values()}
        reader = reader_of(module)
        assert reader is not None
        self.is_video, self._names = reader.is_video, _keywords(reader.runs[0])
        #: The sizes of stream at which ComfyUI's own code is faster.
        self._outrun: set[torch.Size] = set()
        weights = {layer.weight._qdata.dtype for layer in self._layers}
        weights |= {torch.int8} if shared.convert_to_int8 else set()
        self._weights = tuple(dtype for dtype in (torch.int8, FP8) if dtype in weights)
        self._reading = _Reading()
        # Not a bound method, whose cycle would keep the weights until the next collection.
        self.watch = Watch(module, partial(_objection, self._reading, shared))

    def _ops(self, device: torch.device, dtype: torch.dtype) -> TokenOps:
        ops = select_tokens(device, dtype, self._weights)
        if slower_than_stock(ops.is_native):
            raise Declined(ops.reason)
        return ops

    def obstacle(self, device: torch.device, parts: Iterable[nn.Module | None]) -> str | None:
        """What is known at patching to keep every call from being fused."""
        if reason := _parts_obstacle([part for part in parts if part is not None]):
            return reason
        try:
            if with_room(device, partial(self._ops, device, torch.float16)) is None:
                return NO_ROOM
        except Declined as declined:
            return str(declined)
        # Only int8 GEMMs are ours: the others are the same as in stock.
        work = {
            layer: module.weight.numel()
            for module, layer in self._layers.items()
            if module.quant_format == "int8_tensorwise"
        }
        ours = sum(size * layer.ratio for layer, size in work.items())
        return STOCK_IS_FASTER.reason if ours > MARGIN * sum(work.values()) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self._entry.reason = "torch.compile traces the model"
        elif reason := self._shared.report.block_failure:
            self._entry.reason = reason
        else:
            try:
                return self._call(_calling_loop(), args, kwargs)
            except Declined as declined:
                self._entry.reason = str(declined)
            except Exception as error:  # Cancel is not one
                self._shared.report.block_failure = failure(error)
                raise
        return type(self.module).forward(self.module, *args, **kwargs)

    def _call(self, loop: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shared, names = self._shared, self._names
        last, shared.last_result = shared.last_result and shared.last_result(), None
        given = dict(zip(names, args, strict=False)) | kwargs
        unknown = [name for name in given.keys() - names if given.pop(name) is not None]
        if unknown or len(args) > len(names) or names[0] not in given:
            raise Declined("the block is given arguments that Halo does not know")
        first = given[names[0]]
        like = first if isinstance(first, Tensor) else first[0]
        if like.shape not in self._outrun:
            self._check(like)
            if self._is_outrun(like, given):
                self._outrun.add(like.shape)
        if like.shape in self._outrun:
            self._entry.reason = STOCK_IS_FASTER.reason
            return self._as_stock(*args, **kwargs)

        options = given.get("transformer_options") or {}
        if options.get("patches") or options.get("patches_replace"):
            loop = None
        is_first = loop is not None and not _LOOPS[loop] and options.get("block_index") == 0
        result = self._fused(like, given, lambda x: is_first or (loop is not None and x is last))
        if loop is not None and isinstance(result, Tensor):
            shared.last_result = weakref.ref(result)
        return result

    def _check(self, like: Tensor) -> None:
        shared, reading = self._shared, self._reading
        if reason := self.watch.objection():
            raise Declined(reason)
        is_stale = reading.functions != functions_beside(self.module)
        if is_stale and (reason := _objection(reading, shared, self.module)):
            raise Declined(reason)
        if is_training(like) or torch.is_grad_enabled():
            raise Declined(TRAINING)
        if any(getattr(layer, "comfy_force_cast_weights", False) for layer in self._layers):
            raise Declined(FULL_PRECISION)

    def _is_outrun(self, like: Tensor, given: dict[str, Any]) -> bool:
        """Fusing saves the card work, and may cost the CPU more. So a short call is timed."""
        tokens = like.shape[:-1].numel()
        if tokens > _TIMED_TOKENS or not is_timed(like.device):
            return False

        @cache
        def copies() -> dict[str, Any]:
            streams = {name: tree_map_only(Tensor, Tensor.clone, given[name]) for name in names}
            # Other nodes' patches and attention may count their calls.
            options = dict(given.get("transformer_options") or {})
            if not isinstance(options.get(SLOT), Attention):
                options.pop(SLOT, None)
            options.pop("patches", None)
            return given | streams | {"transformer_options": options}

        def ours() -> None:
            self._check(like)
            self._fused(like, copies(), lambda x: False)

        def theirs() -> None:
            self._as_stock(**copies())

        names = given.keys() & self._names[:2]
        form = type(self.module).__name__, self._weights, self._shared.convert_to_int8, like.dtype
        size = like.shape[:-2], round(2 * math.log2(tokens or 1)), like.shape[-1]
        is_resident = all(is_on(layer, like.device) for layer in self._reading.linears)
        question = "block", *form, *size, is_resident, self._shared.report.attention.mode
        return time_ratio(question, like.device, ours, theirs, if_cpu_bound=True) > _CLEAR_GAIN

    def _as_stock(self, *args: Any, **kwargs: Any) -> Any:
        """With stock's attention too: where the CPU sets the pace, a faster kernel that takes
        longer to launch is a loss."""
        entries: list[Entry | AttentionLine] = [layer.entry for layer in self._layers.values()]
        entries.append(self._shared.report.attention)
        try:
            for entry in entries:
                entry.is_bypassed = True
            return type(self.module).forward(self.module, *args, **kwargs)
        finally:
            for entry in entries:
                entry.is_bypassed = False

    def _fused(
        self, like: Tensor, given: dict[str, Any], is_spare: Callable[[Tensor], bool]
    ) -> Any:
        ops, reading = self._ops(like.device, like.dtype), self._reading
        lender = Lender(ops, like, reading.peers, reading.convertible)
        try:
            with torch.cuda.device(like.device if like.is_cuda else -1):
                steps = Steps(ops, lender, is_spare, self._shared.traces)
                result = reading.run(steps, self.module, **given)
        finally:
            lender.release()
        self._report(lender)
        return result

    def _report(self, lender: Lender) -> None:
        self._entry.reason, self._entry.converted = None, len(lender.converted)
        for module, reason in lender.lent.items():
            if layer := self._layers.get(module):
                path = _CONVERTED if module in lender.converted else layer.fused_path
                layer.entry.ran = stock(reason) if reason else path

    def on(self, model: nn.Module, layers: Mapping[str, LayerForward]) -> FusedForward:
        """The same for another copy of the model, given those of its layers that have moved."""
        own = {p.name: layers.get(p.name) or p.on(model) for p in self._layers.values()}
        module = model.get_submodule(self.name)
        return FusedForward(self.name, module, own, self._entry, self._shared)
