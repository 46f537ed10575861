"""Index arithmetic: where the elements of a view lie, once the copies that made it are skipped.

A transpose, a reshape or a repeat that torch does by copying is only another way to index its
source. So an axis here is a list of (size, stride) pairs, outermost first, as in CuTe's layouts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .graph import Ref

Dim = tuple[int, int]
Axis = tuple[Dim, ...]


class Layout(NamedTuple):
    offset: int
    axes: tuple[Axis, ...]

    @staticmethod
    def of(ref: Ref) -> Layout:
        dims = zip(ref.shape, ref.strides, strict=True)
        return Layout(ref.offset, tuple(coalesced([dim]) for dim in dims))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    @property
    def dims(self) -> list[Dim]:
        return [dim for axis in self.axes for dim in axis]

    @property
    def strides(self) -> tuple[int, ...] | None:
        """As torch would have them, if one stride describes each axis."""
        if any(len(axis) > 1 for axis in self.axes):
            return None
        strides, inner = [], 1
        for axis in reversed(self.axes):
            size, stride = axis[0] if axis else (1, inner)
            strides.append(stride)
            inner = size * stride or inner
        return tuple(reversed(strides))

    def broadcast_to(self, shape: Sequence[int]) -> Layout:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(axes, shape, strict=True)
        return Layout(self.offset, tuple(axis or coalesced([(size, 0)]) for axis, size in pairs))

    def reshaped(self, shape: Sequence[int]) -> Layout | None:
        """The same elements in the same order, if the new axes end where dims can be cut."""
        dims, axes = list(coalesced(self.dims)), []
        for size in reversed(shape):
            if (axis := _take_inner(dims, size)) is None:
                return None
            axes.append(axis)
        return Layout(self.offset, tuple(reversed(axes)))


def coalesced(dims: Iterable[Dim]) -> Axis:
    """The fewest dims that give the same offsets in the same order."""
    merged: list[Dim] = []
    for size, stride in dims:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)


def _take_inner(dims: list[Dim], count: int) -> Axis | None:
    taken: list[Dim] = []
    while count > 1:
        size, stride = dims.pop()
        if size % count == 0 and size > count:
            dims.append((size // count, stride * count))
            size = count
        elif count % size:
            return None
        taken.insert(0, (size, stride))
        count //= size
    return tuple(taken)


def paired(a: Sequence[Axis], b: Sequence[Axis]) -> list[tuple[int, int, int]] | None:
    """For two layouts of one shape, dims that serve both: a size, a's stride and b's. They are
    sorted by a's strides, largest first, and merged where both allow."""
    found = []
    for first, second in zip(a, b, strict=True):
        ours, theirs = list(first), list(second)
        while ours:
            size = min(ours[-1][0], theirs[-1][0])
            one, other = _take_inner(ours, size), _take_inner(theirs, size)
            if one is None or other is None or len(one) + len(other) > 2:
                return None
            found.append((size, one[0][1], other[0][1]))
    merged: list[tuple[int, int, int]] = []
    for size, own, other_stride in sorted(found, key=lambda dim: -dim[1]):
        if merged and merged[-1][1:] == (size * own, size * other_stride):
            size *= merged.pop()[0]
        merged.append((size, own, other_stride))
    return merged


class Mapping(NamedTuple):
    """Takes an element's place in one address space to its place in another."""

    offset: int
    #: As ``paired`` gives them.
    dims: list[tuple[int, int, int]]

    @staticmethod
    def between(whole: Ref, layout: Layout) -> Mapping | None:
        """From the buffer of which ``whole`` is all, to where ``layout`` has the same elements."""
        dims = paired(Layout.of(whole).axes, layout.axes)
        if dims is None or not all(stride for _, stride, _ in dims):
            return None
        nests = all(a[1] >= b[0] * b[1] for a, b in itertools.pairwise(dims))
        return Mapping(layout.offset, dims) if nests else None

    def of(self, layout: Layout) -> Layout | None:
        """None if some step of the view would carry from one dim into the next."""
        rest, reach = layout.offset, []
        for _, stride, _ in self.dims:
            index, rest = divmod(rest, stride)
            reach.append(index)
        offset = self.offset + sum(i * dim[2] for i, dim in zip(reach, self.dims, strict=True))
        axes = []
        for axis in layout.axes:
            dims: list[Dim] = []
            for size, stride in axis:
                if (found := self._axis(size, stride, reach)) is None:
                    return None
                dims += found
            axes.append(coalesced(dims))
        carries = any(index >= dim[0] for index, dim in zip(reach, self.dims, strict=True))
        return None if rest or carries else Layout(offset, tuple(axes))

    def _axis(self, size: int, stride: int, reach: list[int]) -> Axis | None:
        if not stride:
            return coalesced([(size, 0)])
        axis: list[Dim] = []
        while size > 1:
            place = next((i for i, dim in enumerate(self.dims) if dim[1] <= stride), None)
            if place is None:
                return None
            length, own, other = self.dims[place]
            step, remainder = divmod(stride, own)
            count = size if step * (size - 1) < length else length // step
            if remainder or count < 2 or size % count:
                return None
            axis.insert(0, (count, step * other))
            reach[place] += step * (count - 1)
            size, stride = size // count, stride * count
        return coalesced(axis)


def offsets(dims: Sequence[Dim]) -> list[int]:
    """Every offset that the dims give, in order."""
    steps = ([index * stride for index in range(size)] for size, stride in dims)
    return [sum(each) for each in itertools.product(*steps)]
