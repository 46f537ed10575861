"""Finds other packs' changes to the VAE wrapper, which the engine would bypass.

Changes inside the model are the reading's to find. Each check raises Unrecognised with the reason.
"""

from __future__ import annotations

from inspect import isfunction
from typing import Any

import comfy.sd
from torch.nn import Module

from ..families import Unrecognised
from .bindings import Bindings
from .overrides import in_methods


def check_instance(vae: Any, method: str) -> None:
    """A method that is set on the wrapper itself hides Halo's."""
    if method in vars(vae):
        raise Unrecognised(f"another node has replaced this VAE's {method}")


def check_wrapper(vae: Any, stock_class: type, method: str, model: Any) -> None:
    """``model`` is what ``method`` of ``stock_class`` would call."""
    # A function's globals tell where it was written, even if it has been put into core's class.
    if getattr(getattr(stock_class, method, None), "__globals__", None) is not vars(comfy.sd):
        raise Unrecognised(f"another node has replaced this VAE's {method}")
    loaded = getattr(vae.patcher.model, "halo_model", vae.patcher.model)
    if model is not loaded:
        is_compiled = hasattr(model, "_orig_mod")
        raise Unrecognised(
            f"another node has {'compiled' if is_compiled else 'replaced'} this VAE's model"
        )
    if vae.patcher.object_patches:
        raise Unrecognised(
            "another node has replaced layers of this VAE, and Halo would bypass them"
        )
    if method.endswith("_tiled"):
        check_tiling(method, vae, stock_class)
        check_tiling(method, model, type(model))


def check_tiling(method: str, owner: Any, kind: type) -> None:
    """Halo runs none of the code that cuts and blends tiles, in the wrapper or in the model."""
    operation = method.removesuffix("_tiled")
    methods = {
        (cls, name): value
        for cls in kind.__mro__
        for name, value in vars(cls).items()
        if operation in name and "tiled" in name and isfunction(value)
    }
    for _, name in methods:
        if name != method or isinstance(owner, Module):  # a later node may wrap Halo's own
            check_instance(owner, name)
    if reason := in_methods(methods, Bindings()):
        raise Unrecognised(reason)
