"""Tells ComfyUI that fused blocks need less memory, so that it keeps more weights on the card.

ComfyUI asks before it applies a clone's patches, and asks the model that all clones share. So the
estimate is lowered only while it prepares this clone's sampling.
"""

from __future__ import annotations

from typing import Any

import comfy.ldm.modules.attention as host
import comfy.model_management
from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS

from ..overrides import StandIn
from .attention import in_place_of
from .blocks import FusedForward
from .report import ModelReport

#: Of ComfyUI's estimate. Fused blocks need far less: this is what they need layer by layer, which
#: a sampler may yet ask for.
_SHARE = 0.6


def _will_be_fused(patcher: Any, report: ModelReport, model_options: dict[str, Any]) -> bool:
    options = model_options["transformer_options"]
    if in_place_of(host.optimized_attention, options) is None:
        return False
    if options.get("patches") or patcher.injections or patcher.hook_patches:
        return False
    if patcher.force_cast_weights or TORCH_COMPILE_KWARGS in model_options:
        return False
    if patcher.load_device.type == "cuda" and patcher.model.get_dtype_inference().itemsize != 2:
        return False
    blocks = [patch for patch in patcher.object_patches.values() if isinstance(patch, FusedForward)]
    if len(blocks) < len(report.blocks):
        return False
    others = [f"{key}." for key, p in patcher.object_patches.items() if not isinstance(p, StandIn)]
    for block in blocks:
        name = f"{block.name}."
        is_changed = any(name.startswith(other) or other.startswith(name) for other in others)
        if is_changed or not block.is_video or block.watch.objection():
            return False
    return not comfy.model_management.in_training


def prepare_sampling(
    report: ModelReport, executor: Any, patcher: Any, *arguments: Any, **keywords: Any
) -> Any:
    model = patcher.model
    factor = model.memory_usage_factor
    if _will_be_fused(patcher, report, keywords.get("model_options") or patcher.model_options):
        model.memory_usage_factor = factor * _SHARE
    try:
        return executor(patcher, *arguments, **keywords)
    finally:
        model.memory_usage_factor = factor
