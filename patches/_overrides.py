"""Finds code in a module tree that is neither ComfyUI's nor torch's, which Halo would bypass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from torch import nn

from ._fingerprint import has_global_hooks

_STOCK_PACKAGES = ("comfy", "comfy_kitchen", "torch", "contextlib")
_COMPILED = "another node has compiled {} with torch.compile, and Halo would bypass that"
_CHANGED = "another node has {}, and Halo would bypass that"


def override(
    modules: Mapping[str, nn.Module], entry: str, ours: tuple[type, ...] = ()
) -> str | None:
    """Why stock must run the method ``entry`` of the module named "", if it must.

    Methods whose type is one of ``ours`` are Halo's own.
    """
    if has_global_hooks():
        return _CHANGED.format("hooked every module")
    methods = _reached(modules, entry)
    replaced = {name: cls for (cls, name), method in methods.items() if not _is_stock(method)}
    names = {"forward", *(name for method in methods.values() for name in _names_in(method))}
    for path, module in modules.items():
        own, kind, where = vars(module), type(module), path or "the model"
        if "_orig_mod" in module._modules or own.get("_compiled_call_impl") is not None:
            return _COMPILED.format(where)
        if path and not _is_stock_module(kind.__module__):
            return _CHANGED.format(f"replaced {path} with its {kind.__name__}")
        if module._forward_hooks or module._forward_pre_hooks:
            return _CHANGED.format(f"hooked {where}")
        for name in sorted(own.keys() & (names if path else {entry, *names - {"forward"}})):
            if hasattr(own[name], "_torchdynamo_orig_callable"):
                return _COMPILED.format(f"{name} of {where}")
            if not isinstance(own[name], ours) and _is_foreign(module, name):
                return _CHANGED.format(f"replaced {name} of {where}")
    for name, cls in replaced.items():
        if hasattr(vars(cls)[name], "_torchdynamo_orig_callable"):
            return _COMPILED.format(f"{cls.__name__}.{name}")
        return _CHANGED.format(f"replaced the code of {cls.__name__}.{name}")
    return None


def _reached(modules: Mapping[str, nn.Module], entry: str) -> dict[tuple[type, str], Any]:
    """The classes' methods that a call may run, going by the names that their code mentions."""
    inner = {cls for path, module in modules.items() if path for cls in type(module).__mro__}
    classes = [*inner.union(type(modules[""]).__mro__) - {nn.Module, object}]
    methods: dict[tuple[type, str], Any] = {(nn.Module, "__call__"): nn.Module.__call__}
    pending = list({entry, "forward", "__call__"})
    seen = set(pending)
    for name in pending:
        # A VAE's own forward runs both its networks, and neither decode nor encode calls it.
        for cls in inner.intersection(classes) if name == "forward" != entry else classes:
            member = vars(cls).get(name)
            method = getattr(member, "__func__", member)
            if callable(method) and not isinstance(method, type):
                methods[cls, name] = method
                if _is_stock(method):
                    new = set(_names_in(method)) - seen
                    seen |= new
                    pending += new
    return methods


def _names_in(code: Any) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
    elif callable(code):
        yield from _names_in(getattr(code, "__code__", None))
        yield from _names_in(getattr(code, "__wrapped__", None))


def _is_stock_module(name: str) -> bool:
    return name.partition(".")[0] in _STOCK_PACKAGES


def _is_stock(function: Any) -> bool:
    """Goes by a function's globals, since ``functools.wraps`` copies its ``__module__``."""
    if hasattr(function, "_torchdynamo_orig_callable"):
        return False
    home = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    return _is_stock_module(home) and (wrapped is None or _is_stock(wrapped))


def _is_foreign(module: nn.Module, name: str) -> bool:
    value, method = vars(module)[name], getattr(type(module), name, None)
    if not callable(value) or isinstance(value, type):
        return False
    if method is None:
        return not _is_stock(value)
    # A pack that undoes its patch may leave the class's own method on the instance.
    return getattr(value, "__func__", None) is not method or value.__self__ is not module
