"""Finds code in a module tree that is neither ComfyUI's nor torch's, which Halo would bypass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from inspect import isbuiltin, isfunction, isroutine
from types import CodeType
from typing import Any

from torch import nn

from .fingerprint import has_global_hooks

_STOCK_PACKAGES = ("comfy", "comfy_kitchen", "torch", "einops", "contextlib")
_COMPILED = "another node has compiled {} with torch.compile, and Halo would bypass that"
_CHANGED = "another node has {}, and Halo would bypass that"


class StandIn:
    """A forward of Halo's own, which computes what the module's does."""


def override(modules: Mapping[str, nn.Module], entry: str) -> str | None:
    """Why stock must run the method ``entry`` of the module named "", if it must."""
    return in_modules(modules, entry) or in_classes(modules, entry)


def in_modules(modules: Mapping[str, nn.Module], entry: str) -> str | None:
    """With "forward" as the entry, the root's own hooks and wrappers have had their turn."""
    if has_global_hooks() and len(modules) > 1:
        return _CHANGED.format("hooked every module")
    names = {name for method in _reached(modules, entry).values() for name in _names_in(method)}
    for path, module in modules.items():
        own, where = vars(module), path or "the model"
        if path or entry != "forward":
            if "_orig_mod" in module._modules or own.get("_compiled_call_impl") is not None:
                return _COMPILED.format(where)
            if module._forward_hooks or module._forward_pre_hooks:
                return _CHANGED.format(f"hooked {where}")
        if path and not is_stock_class(module):
            return _CHANGED.format(f"replaced {path} with its {type(module).__name__}")
        called = {*names, "forward"} if path else {*names, entry} - {"forward"}
        for name in sorted(own.keys() & called):
            if _is_foreign(module, name):
                return _replaced(own[name], f"{path}.{name}" if path else name)
    return None


def in_classes(modules: Mapping[str, nn.Module], entry: str) -> str | None:
    for (cls, name), method in _reached(modules, entry).items():
        if not _is_stock(method):
            return _replaced(method, f"{cls.__name__}.{name}")
    return None


def is_stock_class(module: nn.Module) -> bool:
    return _is_stock_module(type(module).__module__)


def _replaced(function: object, name: str) -> str:
    if _is_compiled(function):
        return _COMPILED.format(name)
    return _CHANGED.format(f"replaced the code of {name}")


def _is_compiled(function: object) -> bool:
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    is_wrapped = isfunction(function) and hasattr(function, "_torchdynamo_orig_callable")
    return is_wrapped and not is_disabled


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
    elif isfunction(code):
        yield from _names_in(code.__code__)
        yield from _names_in(getattr(code, "__wrapped__", None))


def _is_stock_module(name: str) -> bool:
    return name.partition(".")[0] in _STOCK_PACKAGES


def _is_stock(function: Any) -> bool:
    """Goes by a function's globals, since ``functools.wraps`` copies its ``__module__``."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if _is_compiled(function) or not _is_stock_module(home):
        return False
    return not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__)


def _is_foreign(module: nn.Module, name: str) -> bool:
    value, method = vars(module)[name], getattr(type(module), name, None)
    if not callable(value) or isinstance(value, type | StandIn):
        return False
    if method is None:
        # ComfyUI keeps functions, torch's built-ins and callable objects of its own as attributes.
        value = value.func if isinstance(value, partial) else value
        if isroutine(value) and not isbuiltin(value):
            return not _is_stock(value)
        return not _is_stock_module(getattr(value, "__module__", None) or "")
    # A pack that undoes its patch may leave the class's own method on the instance.
    return getattr(value, "__func__", None) is not method or value.__self__ is not module
