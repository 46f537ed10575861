"""Describes what a block returns or hands to a leaf, so that a replay can make the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ....engine.blocks import NotCapturable, Ref, Tracer
from ...guards import is_stock_class
from .reads import Absent, Path, follow, is_constant
from .twins import TwinDict, path_of


class Given(NamedTuple):
    """Something that the call was given."""

    path: Path


class Made(NamedTuple):
    """A container or an object that the block made. One with a number is made once in a call."""

    kind: type
    contents: Any
    number: int | None = None
    #: For a dictionary, the one that it is a copy of.
    original: Path | None = None


class Describer:
    def __init__(self, tracer: Tracer, lists: Mapping[int, Any]) -> None:
        self._tracer, self._lists = tracer, lists
        #: The containers that leaves may share. Each is held, so that no other takes its id.
        self._shared: dict[int, tuple[int, Any]] = {}

    def _number(self, value: Any, refs: list[Ref]) -> int | None:
        """A container of the block's own results is not held, since it would keep their memory."""
        if id(value) in self._shared or all(map(self._tracer.is_untouched_input, refs)):
            return self._shared.setdefault(id(value), (len(self._shared), value))[0]
        return None

    def __call__(self, value: Any, refs: list[Ref]) -> Any:
        """Adds each tensor that the value holds to ``refs``."""
        kind, first = type(value), len(refs)
        if (path := path_of(value)) is not None:
            return Given(path)
        if isinstance(value, Tensor):
            refs.append(self._tracer.ref(value))
            return refs[-1]
        ends = (value.start, value.stop, value.step) if kind is slice else (value,)
        if all(map(is_constant, ends)):
            return value
        if id(value) in self._lists:
            return Given(self._lists[id(value)][0])
        if kind is TwinDict and value.changes is None:
            return Given(value.path)
        if isinstance(value, list | tuple):
            items = [self(each, refs) for each in value]
            return Made(kind, items, self._number(value, refs[first:]) if kind is list else None)
        if kind in (dict, TwinDict):
            own, original = (value.changes, value.path) if kind is TwinDict else (value, None)
            entries = {key: self(each, refs) for key, each in own.items()}
            return Made(dict, entries, self._number(value, refs[first:]), original)
        if is_stock_class(kind) and hasattr(value, "__dict__") and not callable(value):
            return Made(kind, {name: self(each, refs) for name, each in vars(value).items()})
        raise NotCapturable(f"it hands on a {kind.__name__}")


def build(
    template: Any, roots: Sequence[Any], view: Callable[[Ref], Tensor], made: dict[int, Any]
) -> Any:
    """``made`` has the containers of earlier leaves, whose changes to them later ones see."""
    kind = type(template)
    if kind is Ref:
        return view(template)
    if kind is Given:
        return follow(roots, template.path)
    if kind is not Made:
        return template
    kind, contents, number, original = template
    result, before = made.get(number, (None, None))
    if isinstance(contents, list):
        items = [build(each, roots, view, made) for each in contents]
        if result is None:
            result = getattr(kind, "_make", kind)(items)
        elif before != contents:
            result[:] = items
    else:
        entries = {key: build(each, roots, view, made) for key, each in contents.items()}
        if kind is not dict:
            vars(result := object.__new__(kind)).update(entries)
            return result
        if result is None:
            result, before = {} if original is None else follow(roots, original).copy(), {}
        for key in before.keys() - contents.keys():
            result.pop(key, None)
        for key, value in entries.items():
            if value is Absent:
                result.pop(key, None)
            elif key not in before or before[key] != contents[key]:
                result[key] = value
    if number is not None:
        made[number] = result, contents
    return result
