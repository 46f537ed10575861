"""Finds other packs' changes to a VAE, which the engine would bypass. Each answer is a reason."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

_METHODS = ("decode", "encode")
_OTHER_HALF = {"decode": "encoder", "encode": "decoder"}
_LAYER_METHODS = ("forward", "_conv_forward", "forward_comfy_cast_weights")


def in_wrapper(vae: Any) -> str | None:
    import comfy.sd

    for name in _METHODS:
        if getattr(getattr(vae, name), "__func__", None) is not getattr(comfy.sd.VAE, name):
            return "another node has replaced this VAE's decode or encode"
    return in_model(vae, vae.first_stage_model)


def in_model(vae: Any, model: Any) -> str | None:
    """``model`` is what the stock wrapper would call."""
    loaded = getattr(vae.patcher.model, "halo_model", vae.patcher.model)
    if model is not loaded or not isinstance(model, torch.nn.Module) or replaces_methods(model):
        return "another node has replaced this VAE's model"
    if vae.patcher.object_patches:
        return "another node has replaced layers of this VAE, and Halo would bypass them"
    return None


def replaces_methods(model: Any) -> bool:
    return any(name in vars(model) for name in _METHODS)


def in_layers(
    model: torch.nn.Module, operation: str, padding_modes: Mapping[str, str]
) -> str | None:
    """The tree is shared, so this can change at any time: ask for each call, once it is loaded."""
    # named_modules takes several times as long, which a single image's time shows.
    found = [("", model)]
    for name, module in found:
        own, kind = vars(module), type(module)
        if name and not kind.__module__.startswith(("comfy.", "torch.")):
            change = f"replaced {name} with its {kind.__name__}"
        elif own["_forward_hooks"] or own["_forward_pre_hooks"]:
            change = f"hooked {name or 'the model'}"
        elif not own.keys().isdisjoint(_LAYER_METHODS) and _has_foreign_code(module):
            change = f"replaced the code of {name or 'the model'}"
        elif own.get("padding_mode", "zeros") != padding_modes.get(name, "zeros"):
            change = f"given {name} {own.get('padding_mode')} padding"
        else:
            for part, child in own["_modules"].items():
                if child is not None and (name or part != _OTHER_HALF[operation]):
                    found.append((f"{name}.{part}" if name else part, child))
            continue
        return f"another node has {change}, and Halo would bypass that"
    return None


def _has_foreign_code(module: torch.nn.Module) -> bool:
    """A pack that undoes its patch may leave the class's own method on the instance."""
    return any(
        getattr(vars(module)[method], "__func__", None) is not getattr(type(module), method, False)
        for method in _LAYER_METHODS
        if method in vars(module)
    )
