"""Chooses which LoRAs are side paths, and has ComfyUI load the model without those."""

from __future__ import annotations

import copy
import math
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management
import comfy.ops
import torch
from comfy.patcher_extension import CallbacksMP
from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS
from torch import nn

from ...kernels_native import settings
from ..memory import vram
from .blocks import find_blocks
from .capture import has_own, is_linear
from .lora import SidePath, is_low_rank, put_on, take_off
from .operands import gguf, layer_form
from .reloading import merge_again, without_reloading
from .report import ModelReport, count
from .sampling import ROOT
from .supply import prioritize, spread

#: Dynamic VRAM merges the LoRAs of far smaller layers as it loads, and calls no weight function.
_PAGED_WEIGHT = 1 << 16
#: Merging this share of the weights on every step costs about what any side paths do.
_EVEN_SHARE = 0.1
#: The most that side paths may add to the multiply-adds of layers that ComfyUI would merge only
#: once. A quantized weight is worth more, since merging rounds it again.
_MOST_QUANTIZED, _MOST_16_BITS = 0.16, 0.08
#: On a 16-bit layer a smaller rank counts as this one, for its launch and its pass over the input.
_LEAST_RANK = 128
#: Factors cannot be evicted, so they stay in VRAM only up to this share of the room for weights.
_FACTOR_SHARE = 0.5
_ANOTHER_LOADER = "another pack loads the model"
_UNLOADED = {
    **dict.fromkeys(("weight_function", "bias_function"), ()),
    **dict.fromkeys(("weight_lowvram_function", "bias_lowvram_function")),
    "comfy_force_cast_weights": False,
}
#: The models on which a load did not leave the id of the patches that it was given.
_loaded_by_others: weakref.WeakSet[nn.Module] = weakref.WeakSet()
#: By ComfyUI's model, how many samplings have been prepared and not yet cleaned up.
_samplings: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
#: By ComfyUI's model, the id of its last load here, and the parameters that it merged patches into.
_merged: weakref.WeakKeyDictionary[nn.Module, tuple[object, set[str]]] = weakref.WeakKeyDictionary()
#: The models whose pages have been spread over their blocks.
_spread: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _has_gemm(layer: Any) -> bool:
    """Whether one of Halo's GEMMs takes the layer, whatever the last load has set on it."""
    bare = copy.copy(layer)
    vars(bare).update(_UNLOADED)
    return layer_form(bare, torch.bfloat16, None) is not None


def _candidates(patcher: Any, report: ModelReport) -> tuple[list[SidePath], int]:
    """Returns the side paths that the blocks could have, and their other patched layers' count."""
    paths, others = [], 0
    blocks = tuple(f"{name}." for name in report.blocks)
    # The tree may still have the last patcher's object patches, which hide some layers.
    modules = dict(patcher.model.named_modules()) if patcher.patches else {}
    for key, patches in patcher.patches.items():
        name = key.removesuffix(".weight")
        if name == key or not key.startswith(blocks):
            continue
        layer, entry = modules.get(name), report.entries.get(name)
        if layer is None or not is_linear(layer):
            continue
        shape, is_gguf = (layer.out_features, layer.in_features), gguf.is_quantized(layer)
        calls_functions = (
            isinstance(layer, comfy.ops.CastWeightBiasOp)
            and (not is_gguf or gguf.ignores_functions(layer))
            and math.prod(shape) >= _PAGED_WEIGHT
            and patcher.weight_wrapper_patches.keys().isdisjoint((key, f"{name}.bias"))
        )
        is_left = layer._forward_hooks or layer._forward_pre_hooks or (entry and entry.is_outrun)
        is_apart = calls_functions and not is_left and _has_gemm(layer)
        if is_apart and all(is_low_rank(each, shape) for each in patches):
            on_bias = None if is_gguf or layer.bias is None else patcher.patches.get(f"{name}.bias")
            paths.append(SidePath(layer, key, patches, on_bias))
        else:
            others += 1
    return paths, others


def _obstacle(patcher: Any, is_fused: bool) -> str | None:
    """Says what keeps layers out of plans, where a side path costs more than a merged weight. It
    never goes by an earlier sampling, so that one prompt always gives one result."""
    if patcher.hook_patches:
        return "the model has scheduled LoRAs too"
    if patcher.get_additional_models_with_key("multigpu"):
        return "the model runs on several cards"
    if patcher.model in _loaded_by_others:
        return _ANOTHER_LOADER
    replaced = patcher.model_options["transformer_options"].get("patches_replace", {})
    is_changed = (
        patcher.injections
        or patcher.force_cast_weights
        or TORCH_COMPILE_KWARGS in patcher.model_options
        or any(key.startswith(ROOT) for key in patcher.object_patches)
        or any(map(replaced.get, ("attn1", "attn2")))
    )
    if is_changed or management.in_training or not is_fused:
        return "not every block is wholly fused"
    return None


def _may_run_alone(patcher: Any, report: ModelReport) -> bool:
    """Whether another pack's code may call some of the blocks' layers, outside any plan. Raylight
    puts its code in only as the model is loaded. The last patcher's object patches do not count."""
    blocks, stale = tuple(f"{name}." for name in report.blocks), (*patcher.object_patches_backup,)
    return bool(patcher.get_all_callbacks(CallbacksMP.ON_LOAD)) or any(
        (key := f"{name}.forward").startswith(blocks) and not key.startswith(stale)
        for name, module in patcher.model.named_modules()
        if has_own(module, "forward") and not is_linear(module)
    )


def _is_quantized(path: SidePath) -> bool:
    weight = path.layer().weight  # type: ignore[union-attr]
    return isinstance(weight, comfy.ops.QuantizedTensor) or weight.dtype.itemsize == 1


def _is_on_wgmma(device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and settings.backend() not in ("mma", "torch")


def costs_more(
    paths: Sequence[SidePath], streamed: float, is_on_wgmma: bool, may_run_alone: bool = False
) -> bool:
    """Whether the side paths cost more than merging, where this share of the weights streams."""
    # ComfyUI-GGUF merges on every call, as ComfyUI does for a weight that streams.
    if any(gguf.is_quantized(path.layer()) for path in paths):
        streamed = 1
    if streamed > _EVEN_SHARE:
        return False
    if may_run_alone:  # where a side path is two more passes over the tokens
        return True
    added = allowed = 0.0
    # Elsewhere a 16-bit GEMM is cuBLAS's, to which a side path of any rank adds 9% or more.
    in_16_bits = _LEAST_RANK, _MOST_16_BITS if is_on_wgmma else 0
    for path in paths:
        least, most = (0, _MOST_QUANTIZED) if _is_quantized(path) else in_16_bits
        added += max(path.rank, least) * sum(path.shape)
        allowed += most * math.prod(path.shape)
    return added > allowed


class Loading:
    """One load of a patcher, for a sampling of a latent of this shape. ``is_fused`` is whether all
    its blocks were planned to be."""

    def __init__(
        self, patcher: Any, report: ModelReport, is_fused: bool, latent: Sequence[int]
    ) -> None:
        self._patcher, size = patcher, patcher.model_size()
        # ComfyUI's estimates are about twice what a sampling takes.
        needed = patcher.model.memory_required(list(latent)) / 2
        room = vram.for_weights(patcher.load_device) - management.minimum_inference_memory()
        room = max(room - needed, 0)
        paths, others = _candidates(patcher, report)
        reason = paths and _obstacle(patcher, is_fused)
        # By the card alone: if the choice changed with the latent, so would the loaded weights.
        card = management.get_total_memory(patcher.load_device)
        streamed = 1 - (card - management.minimum_inference_memory()) / size
        if paths and not reason:
            where = _is_on_wgmma(patcher.load_device), _may_run_alone(patcher, report)
            if costs_more(paths, streamed, *where):
                reason = "the model fits the card, and side paths would cost these layers more"
        how = f"merged, because {reason}" if reason else "as a side path of the GEMM"
        merged = "merged, because they are not low-rank or no GEMM of Halo's takes the layer"
        lines = ((len(paths), how), (others, merged))
        report.loras = [f"LoRAs on {count(n, 'layer')}: {words}" for n, words in lines if n]

        self._paths, factors = [] if reason else paths, 0
        # In this order, every block has about as much to stream.
        for path in sorted(self._paths, key=lambda each: each.nbytes):
            path.is_resident = factors + path.nbytes <= _FACTOR_SHARE * room
            factors += path.nbytes * path.is_resident
        self._streams = size + factors > room
        ring = 2 * max(size - max(room - factors, 0), 0) / max(len(report.blocks), 1)
        #: The VRAM that ComfyUI must leave free for the factors and the ring of streamed weights.
        #: Dynamic VRAM gives way by itself.
        self.reserve = 0 if patcher.is_dynamic() or not is_fused else int(factors + ring)
        #: Set if the load has left out LoRAs that nothing applies. It must then be made again.
        self.has_failed = False

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Surrounds ComfyUI's load, which sees none of the side paths' patches. Any later load
        finds that the weights are not those of its own patches, and merges as usual."""
        patcher, model = self._patcher, self._patcher.model
        kept = patcher.patches, patcher.patches_uuid
        if keys := {each.key: None for path in self._paths for each in (path, *path.on_bias)}:
            patcher.patches = {key: each for key, each in kept[0].items() if key not in keys}
            patcher.patches_uuid = uuid.uuid5(kept[1], "".join(keys))
        try:
            take_off(model)
            keeping = _keeping_pages if patcher.is_dynamic() else _keeping_weights
            with keeping(patcher):
                yield
            self.has_failed = (
                bool(keys) and model.current_weight_patches_uuid != patcher.patches_uuid
            )
        finally:
            patcher.patches, patcher.patches_uuid = kept
        if self.has_failed:
            _loaded_by_others.add(model)
            patcher.detach()
            return
        _samplings[model] = _samplings.get(model, 0) + 1
        if self._streams and patcher.is_dynamic() and model not in _spread:
            _spread.add(model)
            spread(blocks := [block for _, block in find_blocks(getattr(model, ROOT))])
            prioritize(model, blocks)
        put_on(model, self._paths)
        for path in self._paths:
            if gguf.is_quantized(layer := path.layer()):
                # That pack's patcher merges nothing, and hangs the LoRAs on the weight.
                patcher.patch_weight_to_device(path.key, device_to=layer.weight.device)  # type: ignore[union-attr]


def clean_up(model: nn.Module) -> None:
    """Ends a sampling's side paths, unless it ran within another sampling of the model."""
    if running := max(_samplings.pop(model, 0) - 1, 0):
        _samplings[model] = running
    take_off(model, only_if_stale=running > 0)


def _is_merged(own: dict[str, Any]) -> bool:
    return bool(own.get("weight_lowvram_function") or own.get("bias_lowvram_function"))


@contextmanager
def _keeping_pages(patcher: Any) -> Iterator[None]:
    """After any change of patches, dynamic VRAM takes all weights for stale. Those that have
    nothing merged into them, before or after, are not."""
    owns: list[Any] = [own for own in map(vars, patcher.model.modules()) if "_v" in own]
    good = [(own, own["_v"], own["_v_signature"]) for own in owns if own.get("_v_signature")]
    good = [each for each in good if not _is_merged(each[0])]
    with without_reloading(patcher):
        yield
    for own, pages, signature in good:
        if own.get("_v") is pages and not _is_merged(own):
            own["_v_signature"] = signature


def _drop_others_patches(patcher: Any) -> None:
    """ComfyUI hangs a layer's patches on it as it offloads the layer, side paths' patches too, and
    only a reload takes them off."""
    owns: list[Any] = [*map(vars, patcher.model.modules())]
    for own in owns:
        for name in own.keys() & {"weight_function", "bias_function"}:
            own[name] = [
                each
                for each in own[name]
                if not getattr(each, "is_lowvram_patch", False) or each.key in patcher.patches
            ]


@contextmanager
def _keeping_weights(patcher: Any) -> Iterator[None]:
    """After any change of patches, ComfyUI loads the whole model again. If the same parameters
    have patches before and after, only those are merged again, and it is told that all is done."""
    model = patcher.model
    _drop_others_patches(patcher)
    is_plain = not (patcher.weight_wrapper_patches or patcher.force_cast_weights)
    last = _merged.pop(model, None)
    if is_plain and last == (model.current_weight_patches_uuid, {*patcher.patches}):
        if not patcher.patches:
            for module in model.modules():
                gguf.drop_patches(module)
            model.current_weight_patches_uuid = patcher.patches_uuid
        elif model.current_weight_patches_uuid != patcher.patches_uuid:
            merge_again(patcher)
    # Any clone of the patcher unpins all weights when it is freed, and only a reload pins them.
    is_unpinned = model.current_weight_patches_uuid == patcher.patches_uuid and not patcher.pinned
    yield
    if is_plain:
        _merged[model] = patcher.patches_uuid, {*patcher.patches}
    for name, module in model.named_modules() if is_unpinned and model.model_lowvram else ():
        if hasattr(module, "prev_comfy_cast_weights"):  # as ComfyUI marks what it has offloaded
            for parameter, _ in module.named_parameters(name, recurse=False):
                patcher.pin_weight_to_device(parameter)
