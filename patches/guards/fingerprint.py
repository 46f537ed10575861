"""Notices, on every call, whether anything that shapes a module tree's result has changed.

Other nodes share the tree and may change it at any time. A tensor's values are left out, because
Halo reads them afresh on every call, as ComfyUI does.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Container, Iterator, Mapping
from inspect import isfunction
from itertools import chain
from operator import getitem, is_, itemgetter
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from .provenance import is_stock_function

# What ComfyUI writes as it loads, offloads and runs a model. A name missing here costs a reading.
_BOOKKEEPING = re.compile(
    r"(prev_)?comfy_(cast|force_cast|patched)_weights|.*_comfy_model_dtype"
    r"|(weight|bias)(_lowvram)?_function|_v(_.*)?|_pin.*|_prefetch.*|seed_key|device"
    r"|model_(loaded|lowvram|offload).*|lowvram_.*|current_.*|dynamic_.*|skip_injection"
    r"|logged_once|temporal_cache_state"
)
_TORCH_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_SCALARS = (bool, int, float, str, type(None))

_children, _parameters = itemgetter("_modules"), itemgetter("_parameters")
_tables = itemgetter("_buffers", "_forward_hooks", "_forward_pre_hooks")
_flatten = chain.from_iterable


def walk(root: nn.Module, without: Container[str] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Each module by name, parents first, leaving out the root's children in ``without``."""
    for name, module in root.named_modules(remove_duplicate=False):
        if name.partition(".")[0] not in without:
            yield name, module


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that may shape a module's result, other than its tensors and children."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _TORCH_INTERNALS and not _BOOKKEEPING.fullmatch(name)
    }


def _is_immutable(value: object) -> bool:
    return isinstance(value, _SCALARS) or (type(value) is tuple and all(map(_is_immutable, value)))


def _token(value: Any) -> object:
    """Stands for a value without keeping it, or the model that it may refer to, alive."""
    if isinstance(value, _SCALARS):
        return type(value), value
    if isinstance(value, list | tuple):
        return type(value), *map(_token, value)
    return type(value), callable(value) and id(getattr(value, "__func__", value))


class _Weakly:
    """Equals a function for as long as that lives."""

    def __init__(self, function: object) -> None:
        self._reference = weakref.ref(function)

    def __eq__(self, other: object) -> bool:
        other = other._reference() if isinstance(other, _Weakly) else other
        return other is not None and self._reference() is other


def _remembered(members: Mapping[str, Any]) -> dict[str, Any]:
    """Another pack's method may hold the model in its closure."""
    return {
        name: _Weakly(value) if isfunction(value) and not is_stock_function(value) else value
        for name, value in members.items()
    }


class Fingerprint:
    """Modules' identities, classes, attributes, hooks and parameters' shapes; classes' members."""

    def __init__(self, root: nn.Module, without: Container[str] = ()) -> None:
        self._without = without
        self._take(root)

    def matches(self, root: nn.Module) -> bool:
        if self._is_untouched(root):
            return True
        # Bookkeeping may have come or gone, or a value been set to what it was.
        now = Fingerprint(root, self._without)
        if now._state != self._state:
            return False
        vars(self).update(vars(now))
        return True

    def _take(self, root: nn.Module) -> None:
        modules = [module for _, module in walk(root, self._without)]
        self._references = list(map(weakref.ref, modules))
        self._types = list(map(type, modules))
        classes = dict.fromkeys(_flatten(kind.__mro__[:-1] for kind in dict.fromkeys(self._types)))
        self._members = list(map(vars, classes))
        self._members_then = list(map(_remembered, self._members))

        owns = list(map(vars, modules))
        settings = [
            (index, name, value)
            for index, module in enumerate(modules)
            for name, value in settings_of(module).items()
        ]
        immutable = [setting for setting in settings if _is_immutable(setting[2])]
        self._owners, self._names, self._values = zip(*immutable, strict=True)
        self._mutable = [(i, name) for i, name, value in settings if not _is_immutable(value)]
        self._all_names, self._layout_then = list(_flatten(owns)), self._layout(owns)
        tokens = {(index, name): _token(value) for index, name, value in settings}
        self._state = self._references, self._types, self._members_then, self._layout_then, tokens

    def _is_untouched(self, root: nn.Module) -> bool:
        """Whole columns at once, since a Python loop over modules would show in an image's time."""
        modules = [reference() for reference in self._references]
        if modules[0] is not root or list(map(type, modules)) != self._types:
            return False
        owns = list(map(vars, modules))
        values = map(getitem, map(owns.__getitem__, self._owners), self._names)
        return (
            list(_flatten(owns)) == self._all_names
            and all(map(is_, values, self._values))
            and self._members == self._members_then
            and self._layout(owns) == self._layout_then
        )

    def _layout(self, owns: list[dict[str, Any]]) -> tuple[object, ...]:
        children = list(filter(None, map(_children, owns)))
        parameters = list(filter(None, map(_parameters, owns)))
        return (
            list(_flatten(children + parameters)),
            list(map(id, _flatten([table.values() for table in children]))),
            [None if p is None else p.shape for table in parameters for p in table.values()],
            list(map(len, _flatten(map(_tables, owns)))),
            [_token(owns[index][name]) for index, name in self._mutable],
            has_global_hooks(),
        )
