"""What automatic mode's nodes do. Each returns its argument unless it has something better."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

import comfy.model_management as management

from ...kernels_native import settings
from ..memory import is_out_of_memory
from ..model import KEY, patch_model
from ..records import AUTOMATIC
from ..vae import patch_quietly

_log = logging.getLogger("halo")


def _never_failing(patch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(patch)
    def guarded(value: Any) -> Any:
        try:
            return patch(value)
        except Exception as error:  # Cancel is not one
            reason = "memory ran out" if is_out_of_memory(error) else repr(error)
        _log.warning(
            "Halo: automatic mode could not patch a %s (%s), so ComfyUI's own code runs it.",
            type(value).__name__,
            reason,
        )
        return value

    return guarded


@_never_failing
def patched_vae(vae: Any) -> Any:
    if hasattr(vae, "halo"):
        return vae
    patched = patch_quietly(vae, AUTOMATIC, settings.vram_budget_gb())
    if patched is None:
        return vae
    # Under HALO_STRICT the copy must be there, to refuse the call.
    if patched.halo.active or settings.strict():
        return patched
    _log.warning("Halo: %s", patched.halo.summary)
    return vae


@_never_failing
def patched_model(model: Any) -> Any:
    is_diffusion = hasattr(getattr(model, "model", None), "diffusion_model")
    if not is_diffusion or not hasattr(model, "get_attachment") or model.get_attachment(KEY):
        return model
    try:
        patched = patch_model(model)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        patched = None
    if patched is None:  # the self-test found no room, and ComfyUI would cache a refusal
        management.free_memory(management.minimum_inference_memory(), model.load_device)
        management.soft_empty_cache()
        patched = patch_model(model)
    report = patched.get_attachment(KEY)
    report.owner = AUTOMATIC
    return patched if report.active or report.entries else model
