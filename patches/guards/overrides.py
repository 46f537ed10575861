"""Finds other packs' code in a VAE without running it, and so on paths that a test clip misses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from inspect import isbuiltin, isfunction, isroutine
from typing import Any

from torch import nn

from .bindings import Bindings
from .fingerprint import has_global_hooks
from .provenance import (
    is_stock_class,
    is_stock_function,
    is_stock_package,
    mentioned,
    names_in,
    pack_of,
    package_of,
)
from .vae_witness import shapes_no_result

_COMPILED = "another node has compiled {} with torch.compile, and Halo would bypass that"
_CHANGED = "another node has {}, and Halo would bypass that"


def override(modules: Mapping[str, nn.Module], entry: str, bindings: Bindings) -> str | None:
    """Why stock must run the method ``entry`` of the module named "", if it must.

    The answer stands while the modules' fingerprint matches and ``bindings`` hold.
    """
    methods = _reached(modules, entry)
    return _in_modules(modules, entry, methods) or in_methods(methods, bindings)


def in_methods(methods: Mapping[tuple[type, str], Any], bindings: Bindings) -> str | None:
    """Searches classes' methods, and the functions that they name, for another pack's."""
    for (cls, name), method in methods.items():
        if not _is_stock(method):
            return replaced(method, f"{cls.__name__}.{name}")
    pending = list(dict.fromkeys(inner for each in methods.values() for inner in _unwrapped(each)))
    seen = set(pending)
    for function in pending:
        bindings.add_code(function.__code__, function.__globals__)
        for table, name in mentioned(function.__code__, function.__globals__):
            if shapes_no_result(table, name):
                continue
            if _is_a_packs(found := table[name]):
                return replaced(found, f"{table['__name__']}.{name}")
            for inner in _unwrapped(found):
                if inner not in seen and package_of(inner.__globals__) == "comfy":
                    seen.add(inner)
                    pending.append(inner)
    return None


def replaced(function: object, name: str) -> str:
    if _is_compiled(function):
        return _COMPILED.format(name)
    return _CHANGED.format(f"replaced the code of {name} ({pack_of(function)})")


def _in_modules(
    modules: Mapping[str, nn.Module], entry: str, methods: Mapping[tuple[type, str], Any]
) -> str | None:
    if has_global_hooks() and len(modules) > 1:
        return _CHANGED.format("hooked every module")
    names = {name for method in methods.values() for name in _names_in(method)}
    for path, module in modules.items():
        own, where = vars(module), path or "the model"
        if "_orig_mod" in module._modules or own.get("_compiled_call_impl") is not None:
            return _COMPILED.format(where)
        if module._forward_hooks or module._forward_pre_hooks:
            return _CHANGED.format(f"hooked {where}")
        if path and not is_stock_class(type(module)):
            return _CHANGED.format(f"replaced {path} with its {type(module).__name__}")
        called = {*names, "forward"} if path else {*names, entry} - {"forward"}
        for name in sorted(own.keys() & called):
            if _is_foreign(module, name):
                return replaced(own[name], f"{path}.{name}" if path else name)
    return None


def _is_compiled(function: object) -> bool:
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    is_wrapped = isfunction(function) and hasattr(function, "_torchdynamo_orig_callable")
    return is_wrapped and not is_disabled


def _is_stock(method: Any) -> bool:
    return isfunction(method) and is_stock_function(method) and not _is_compiled(method)


def _is_a_packs(value: object) -> bool:
    """ComfyUI also names the functions of libraries that it may never call."""
    value = value.func if isinstance(value, partial) else value
    if not isfunction(value) or _is_stock(value):
        return False
    return _is_compiled(value) or "-packages" not in value.__code__.co_filename


def _reached(modules: Mapping[str, nn.Module], entry: str) -> dict[tuple[type, str], Any]:
    """The classes' methods that a call may run, going by the names that their code mentions."""
    inner = {cls for path, module in modules.items() if path for cls in type(module).__mro__}
    classes = [*inner.union(type(modules[""]).__mro__) - {nn.Module, object}]
    methods: dict[tuple[type, str], Any] = {(nn.Module, "__call__"): nn.Module.__call__}
    pending = list({entry, "forward", "__call__"})
    seen = set(pending)
    for name in pending:
        # A VAE's own forward runs both its networks, and neither decode nor encode calls it.
        for cls in inner.intersection(classes) if name == "forward" else classes:
            member = vars(cls).get(name)
            method = getattr(member, "__func__", member)
            if callable(method) and not isinstance(method, type):
                methods[cls, name] = method
                if _is_stock(method):
                    new = _names_in(method) - seen
                    seen |= new
                    pending += new
    return methods


def _unwrapped(function: Any) -> Iterator[Any]:
    """A function, and each that its decorators wrap."""
    while isfunction(function):
        yield function
        function = getattr(function, "__wrapped__", None)


def _names_in(function: Any) -> set[str]:
    return {name for inner in _unwrapped(function) for name in names_in(inner.__code__)}


def _is_foreign(module: nn.Module, name: str) -> bool:
    value, method = vars(module)[name], getattr(type(module), name, None)
    if not callable(value) or isinstance(value, type):
        return False
    if method is None:
        # ComfyUI keeps functions, torch's built-ins and callable objects of its own as attributes.
        value = value.func if isinstance(value, partial) else value
        if isroutine(value) and not isbuiltin(value):
            return not _is_stock(getattr(value, "__func__", value))
        return not is_stock_package(str(getattr(value, "__module__", None)).partition(".")[0])
    # A pack that undoes its patch may leave the class's own method on the instance.
    return getattr(value, "__func__", None) is not method or value.__self__ is not module
