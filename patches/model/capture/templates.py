"""Describes what a block returns or hands to a leaf, so that a replay can make the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ....engine.blocks import NotCapturable, Ref
from ...guards import is_stock_class
from .reads import Absent, Path, follow, is_constant
from .twins import TwinDict, path_of


class Given(NamedTuple):
    """Something that the call was given."""

    path: Path


class Made(NamedTuple):
    """A container or an object that the block made. One that several leaves get is made once."""

    number: int
    kind: type
    contents: Any
    #: For a dictionary, the one that it is a copy of.
    original: Path | None = None


class Describer:
    def __init__(self, ref: Callable[[Tensor], Ref], lists: Mapping[int, Any]) -> None:
        self._ref, self._lists = ref, lists
        #: Those seen so far are held, so that no other takes their id. They hold no tensors.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._count = 0

    def _number(self, value: Any, is_shared: bool) -> int:
        self._count += 1
        if not is_shared:
            return self._count
        return self._numbers.setdefault(id(value), (self._count, value))[0]

    def __call__(self, value: Any, refs: list[Ref]) -> Any:
        """Adds each tensor that the value holds to ``refs``."""
        kind = type(value)
        if (path := path_of(value)) is not None:
            return Given(path)
        if isinstance(value, Tensor):
            refs.append(self._ref(value))
            return refs[-1]
        if is_constant(value) or (
            kind is slice and is_constant(value.start) and is_constant(value.stop)
        ):
            return value
        if id(value) in self._lists:
            return Given(self._lists[id(value)][0])
        if kind is TwinDict and value.changes is None:
            return Given(value.path)
        if isinstance(value, list | tuple):
            return Made(self._number(value, False), kind, [self(each, refs) for each in value])
        if kind in (dict, TwinDict) or (
            is_stock_class(kind) and hasattr(value, "__dict__") and not callable(value)
        ):
            own = value.changes if kind is TwinDict else value if kind is dict else vars(value)
            before = len(refs)
            contents = {key: self(each, refs) for key, each in own.items()}
            number = self._number(value, len(refs) == before)
            return (
                Made(number, dict, contents, value.path)
                if kind is TwinDict
                else Made(number, kind, contents)
            )
        raise NotCapturable(f"it hands on a {kind.__name__}")


def build(
    template: Any, roots: Sequence[Any], view: Callable[[Ref], Tensor], made: dict[int, Any]
) -> Any:
    """``made`` has the dictionaries of earlier leaves, whose changes to them later ones see."""
    kind = type(template)
    if kind is Ref:
        return view(template)
    if kind is Given:
        return follow(roots, template.path)
    if kind is not Made:
        return template
    number, kind, contents, original = template
    if isinstance(contents, list):
        items = [build(each, roots, view, made) for each in contents]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    entries = {key: build(each, roots, view, made) for key, each in contents.items()}
    if kind is not dict:
        vars(result := object.__new__(kind)).update(entries)
        return result
    result, before = made.get(number) or (
        {} if original is None else follow(roots, original).copy(),
        {},
    )
    for key, value in entries.items():
        if value is Absent:
            result.pop(key, None)
        elif key not in before or before[key] != contents[key]:
            result[key] = value
    if not any(isinstance(each, Tensor) for each in entries.values()):
        made[number] = result, contents
    return result
