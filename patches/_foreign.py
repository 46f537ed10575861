"""Finds other packs' changes to a VAE, which the engine would bypass. Each answer is a reason."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

_METHODS = ("decode", "encode")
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


def in_layers(model: torch.nn.Module, padding_modes: Mapping[str, str]) -> str | None:
    """The tree is shared, so this can change at any time: ask for each call, once it is loaded."""
    for name, module in model.named_modules():
        own, kind = vars(module), type(module)
        if name and not kind.__module__.startswith(("comfy.", "torch.")):
            change = f"replaced {name} with its {kind.__name__}"
        elif module._forward_hooks or module._forward_pre_hooks:
            change = f"hooked {name or 'the model'}"
        elif any(_is_foreign(module, method) for method in _LAYER_METHODS if method in own):
            change = f"replaced the code of {name or 'the model'}"
        elif own.get("padding_mode", "zeros") != padding_modes.get(name, "zeros"):
            change = f"given {name} {own.get('padding_mode')} padding"
        else:
            continue
        return f"another node has {change}, and Halo would bypass that"
    return None


def _is_foreign(module: torch.nn.Module, method: str) -> bool:
    """A pack that undoes its patch may leave the class's own method on the instance."""
    own = getattr(type(module), method, None)
    return own is None or getattr(vars(module)[method], "__func__", None) is not own
