"""``patch_model``: a diffusion model's blocks, attention and linear layers on Halo's kernels.

The clone has wrappers and callbacks, and no object patches. So ComfyUI never puts anything of
Halo's on the module tree, which all clones share.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, MutableMapping
from functools import cache, partial
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP, get_all_wrappers
from comfy_execution.utils import get_executing_context
from torch import Tensor, nn

from ...engine.collector import leave_full_collection_to_host, old_objects_spared
from ...kernels_native.dispatch import Selected, select, slower_than_stock
from ...kernels_native.linear import FP8_LINEAR, INT8_LINEAR
from ..quantized import FORMATS, format_obstacle
from . import attention as slot
from .blocks import find_blocks
from .capture import has_own, is_brief, is_linear
from .estimate import Estimate
from .failures import NO_ROOM, failure, is_one_of_several_ranks, with_room
from .loading import Loading, clean_up
from .lora import take_off
from .operands import decoding_obstacle, format_of, is_decoded
from .precision import PRECISIONS
from .report import (
    OUTSIDE_BLOCKS,
    STOCK_IS_FASTER,
    BlockEntry,
    Entry,
    ModelReport,
    Options,
    Path,
    stock,
)
from .sampling import ROOT, Sampling, token_ops
from .stand_ins import on_kernels
from .supply import gguf_pins
from .timing import TIMED_ROWS, is_stock_faster

KEY = "halo"
#: With a smaller weight the CPU sets the pace, whatever the rows.
_LARGE_WEIGHT = 1 << 22


class _Patch:
    """Serves a patched clone and all of its own clones, which may load the model afresh."""

    def __init__(self, options: Options, report: ModelReport) -> None:
        self._options, self._report, self._estimate = options, report, Estimate()
        self._is_fused = report.is_wholly_fused
        #: By ComfyUI's model. None where a sampling could not be begun, and stock runs it.
        self._samplings: MutableMapping[nn.Module, Sampling | None] = weakref.WeakKeyDictionary()
        #: By ComfyUI's model, what one sampling's ``Precision`` leaves for the next.
        self._roomy: MutableMapping[nn.Module, set[Hashable]] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> _Patch:
        return self

    @old_objects_spared()
    def prepare_sampling(
        self,
        executor: Any,
        model: Any,
        noise_shape: Any,
        conds: Any,
        model_options: Any = None,
        *more: Any,
        **keywords: Any,
    ) -> Any:
        """Wraps ComfyUI's, which loads the patcher ``model``."""
        if get_executing_context():
            leave_full_collection_to_host()
        if model.model in self._samplings:  # it has missed its cleanup, and has the last LoRAs
            self.end_sampling(model)
        loading = Loading(model, self._report, self._is_fused, noise_shape)
        corrected = self._estimate.corrected(
            model, noise_shape, conds, model_options, loading.reserve
        )
        with corrected, loading.apart(), gguf_pins.kept(model):
            if more:
                loaded = executor(model, noise_shape, conds, model_options, *more, **keywords)
            else:
                loaded = executor(
                    model, noise_shape, conds, model_options=model_options, **keywords
                )
        if loading.has_failed:  # and now merges its LoRAs
            how = model, noise_shape, conds, model_options, *more
            return self.prepare_sampling(executor, *how, **keywords)
        return loaded

    def _begin(self, model: Any, device: torch.device, sigmas: Any) -> Sampling | None:
        roomy = self._roomy.setdefault(model, set())
        try:
            return Sampling(model, device, self._options, self._report, is_brief(sigmas), roomy)
        except Exception as error:  # Cancel is not one
            report = self._report
            report.begin()
            report.block_failure = report.attention.failure = failure(error)
            return None

    @old_objects_spared()
    def apply_model(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **conditions: Any,
    ) -> Any:
        """Wraps ComfyUI's, and has its parameters, since another wrapper may name them."""

        def apply(control: Any, options: dict[str, Any]) -> Any:
            return executor(x, t, c_concat, c_crossattn, control, options, **conditions)

        model, options = (
            executor.class_obj,
            {} if transformer_options is None else transformer_options,
        )
        take_off(model, only_if_stale=True)
        if comfy.model_management.in_training:
            return apply(control, options)
        if model not in self._samplings:
            self._samplings[model] = self._begin(model, x.device, options.get("sample_sigmas"))
        if (sampling := self._samplings[model]) is None:
            return apply(control, options)
        precision = sampling.precision
        if _is_seen_by_others(executor, options):
            precision.forbid_repeats()
        return precision.call(
            partial(sampling.call, precision.counting(apply)), control, options, t
        )

    def clean_up(self, patcher: Any) -> None:
        clean_up(patcher.model)
        self.end_sampling(patcher)

    def end_sampling(self, patcher: Any) -> None:
        """Ends them all, since a guider may call a second model with this one's wrappers."""
        if samplings := [*self._samplings.values()]:
            self._samplings.clear()
            for sampling in filter(None, samplings):
                sampling.end()
                sampling.precision.end()
            self._estimate.note(self._report)
            self._report.publish(has_run=True)


def _is_seen_by_others(executor: Any, options: dict[str, Any]) -> bool:
    """Whether code that may count or cache its calls takes part in this call of the model."""
    patcher = executor.class_obj.current_patcher
    return bool(
        executor.idx + 1 < len(executor.wrappers)
        or get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        or any(map(options.get, ("patches", "patches_replace", slot.SLOT)))
        or any(key.startswith(ROOT) for key in getattr(patcher, "object_patches", ()))
        or has_own(getattr(executor.class_obj, ROOT), "forward")
        or is_one_of_several_ranks()
    )


def patch_model(
    model: Any,
    *,
    tile_feed_forward: bool = True,
    attention: str = "exact",
    convert_to_int8: bool = False,
    precision: str = "auto",
) -> Any:
    """A clone of a ModelPatcher whose blocks, attention and 8-bit layers run on Halo's kernels.

    ``model`` is left as it was. The clone's ``get_attachment("halo")`` is a ``ModelReport``.
    """
    if not hasattr(model, "add_object_patch") or not hasattr(model.model, ROOT):
        raise TypeError(
            f"model must be a ComfyUI MODEL, not {type(model).__name__}. Connect it to Load "
            "Diffusion Model, or to a checkpoint loader's MODEL."
        )
    for name, value, values in (
        ("attention", attention, slot.MODES),
        ("precision", precision, PRECISIONS),
    ):
        if value not in values:
            raise ValueError(f"{name} must be one of {', '.join(values)}, not {value!r}")
    patched = model.clone()
    options = Options(tile_feed_forward, attention, convert_to_int8, precision)
    report = _planned(patched, options)
    patch = _Patch(options, report)
    for stage, wrapper in (
        (WrappersMP.PREPARE_SAMPLING, patch.prepare_sampling),
        (WrappersMP.APPLY_MODEL, patch.apply_model),
    ):
        patched.remove_wrappers_with_key(stage, KEY)
        patched.add_wrapper_with_key(stage, KEY, wrapper)
    for event, callback in (
        (CallbacksMP.ON_CLEANUP, patch.clean_up),
        (CallbacksMP.ON_DETACH, gguf_pins.on_detach),
    ):
        patched.remove_callbacks_with_key(event, KEY)
        patched.add_callback_with_key(event, KEY, callback)
    patched.set_attachments(KEY, report)
    report.publish()
    return patched


def _planned(patcher: Any, options: Options) -> ModelReport:
    """What is known before any call. It also has the kernels compiled, tested and timed."""
    report, device = ModelReport(options), patcher.load_device
    root, selected_for = getattr(patcher.model, ROOT), cache(partial(_selected, device))
    root = getattr(root, "_orig_mod", root)
    for name, module in root.named_modules(prefix=ROOT):
        if is_linear(module) and format_of(module) is not None:
            report.entries[name] = _entry(module, device, selected_for, report)
    blocks = dict(find_blocks(root, ROOT))
    reason = token_ops(device, patcher.model.get_dtype_inference(), report, options)[1]
    report.blocks = {name: BlockEntry(type(b).__name__, reason) for name, b in blocks.items()}
    line = report.attention
    line.fallback_reason = slot.fallback_reason(options.attention, device)
    if slot.SLOT in patcher.model_options["transformer_options"]:
        line.fallback_reason = line.fallback_reason or slot.BY_A_NODE
    return report


def _entry(module: Any, device: torch.device, selected_for: Any, report: ModelReport) -> Entry:
    if (name := format_of(module)) not in FORMATS and is_decoded(module):
        reason = decoding_obstacle(module)
        return Entry(stock(reason)) if reason else Entry(OUTSIDE_BLOCKS, decoded=name)
    if reason := format_obstacle(module):
        return Entry(stock(reason))
    kind = FORMATS[module.quant_format]
    if (selected := selected_for(kind)) is None:
        return Entry(stock(NO_ROOM))
    if slower_than_stock(selected.kernels.is_native):
        return Entry(stock(selected.reason))
    if selected.reason:
        report.remarks[f"No faster back end runs, because {selected.reason}."] = None
    kernels = f"{kind} on {selected.kernels.tier}"
    try:
        # Only int8 GEMMs are Halo's own wherever stock has a kernel too.
        is_timed = kind == "int8" and module.in_features * module.out_features >= _LARGE_WEIGHT
        dtype = module.weight.dtype
        is_outrun = is_timed and is_stock_faster(module, on_kernels, TIMED_ROWS, dtype, device)
    except Exception as error:
        return Entry(stock(failure(error)))
    return Entry(STOCK_IS_FASTER if is_outrun else Path(kernels), kernels, is_outrun)


def _selected(device: Any, kind: str) -> Selected[Any] | None:
    op = FP8_LINEAR if kind == "fp8" else INT8_LINEAR
    return with_room(device, lambda: select(device).select(op))
