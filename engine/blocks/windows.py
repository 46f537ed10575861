"""Reads a tensor of any shape as a matrix of tokens, or as a table with a row for each token."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .layouts import Axis, Dim, Layout, coalesced, offsets, paired
from .matrices import (
    Activated,
    Columns,
    Gated,
    Matrix,
    Norm,
    Rows,
    Scaled,
    Slice,
    Stored,
    Use,
    Value,
    View,
    side_by_side,
    stack,
    take_columns,
    take_rows,
)

#: Each run of rows costs a launch, so a tensor that has more is left to torch.
_MOST_RUNS = 32


class Window(NamedTuple):
    """A tensor whose elements are those of a matrix, each once."""

    matrix: Matrix
    layout: Layout


class Region(NamedTuple):
    """Runs of rows of equal length, and the same columns of each."""

    starts: list[int]
    run: int
    column: int
    columns: int
    #: The tensor's layout in a matrix of only these rows and columns.
    layout: Layout


def located(use: Use) -> View:
    """Where the elements first lay, before any copy that only moved them."""
    value, layout = use.value, Layout.of(use.ref)
    found = value.mapping.of(layout) if value.mapping and use.ref.dtype == value.dtype else None
    if value.source is not None and found:
        return View(value.source, found)
    return View(value, layout)


def _is_dense(dims: Sequence[Dim]) -> bool:
    merged = coalesced(sorted(dims, key=lambda dim: -dim[1]))
    return not merged or (len(merged) == 1 and merged[0][1] == 1)


def _cut(axis: Axis, width: int) -> Axis:
    """Splits a dim that runs through both channels and rows."""
    dims: list[Dim] = []
    for size, stride in axis:
        inner = width // stride if stride and width % stride == 0 else 0
        is_both = 1 < inner < size and size % inner == 0
        dims += [(size // inner, width), (inner, stride)] if is_both else [(size, stride)]
    return tuple(dims)


def _compacted(axes: Sequence[Axis], rows: list[Dim], columns: int) -> Layout:
    """The layout once the rows that ``rows`` reach, outermost first, lie end to end."""
    strides = {
        dim: columns * math.prod(size for size, _ in rows[place + 1 :])
        for place, dim in enumerate(rows)
    }
    return Layout(0, tuple(coalesced((d[0], strides.get(d, d[1])) for d in a) for a in axes))


def region(layout: Layout, width: int) -> Region | None:
    """The part that a tensor is of a matrix with rows of ``width``."""
    axes = [_cut(axis, width) for axis in layout.axes]
    dims = sorted((dim for axis in axes for dim in axis), key=lambda dim: -dim[1])
    rows = [dim for dim in dims if dim[1] >= width]
    channels = dims[len(rows) :]
    (row, column), columns = divmod(layout.offset, width), math.prod(s for s, _ in channels)
    if not _is_dense(channels) or column + columns > width or any(s % width for _, s in rows):
        return None
    outer = [(size, stride // width) for size, stride in coalesced(rows)]
    run = outer.pop()[0] if outer and outer[-1][1] == 1 else 1
    if math.prod(size for size, _ in outer) > _MOST_RUNS or len(set(rows)) < len(rows):
        return None
    starts = [row + each for each in offsets(outer)]
    if any(b - a < run for a, b in itertools.pairwise(starts)):
        return None
    return Region(starts, run, column, columns, _compacted(axes, rows, columns))


def window_of(matrix: Matrix, layout: Layout) -> Window | None:
    if (part := region(layout, matrix.columns)) is None:
        return None
    rows = stack([take_rows(matrix, start, start + part.run) for start in part.starts])
    return Window(take_columns(rows, part.column, part.column + part.columns), part.layout)


def window_in_memory(view: View) -> Window | None:
    """The last axis is taken as the channels."""
    *leading, last = view.layout.axes or [()]
    if len(last) != 1 or last[0][1] != 1:
        return None
    columns = last[0][0]
    rows = sorted((dim for axis in leading for dim in axis), key=lambda dim: -dim[1])
    if any(stride < columns for _, stride in rows) or len(set(rows)) < len(rows):
        return None
    matrix = _stored(view, rows, last, columns)
    return Window(matrix, _compacted(view.layout.axes, rows, columns)) if matrix else None


def spliced(base: Matrix, part: Region, new: Matrix) -> Matrix:
    """The base, with ``new`` in place of that part of it."""
    pieces, done = [], 0
    for index, start in enumerate(part.starts):
        pieces += [take_rows(base, done, start)] if done < start else []
        old, done = take_rows(base, start, start + part.run), start + part.run
        edges = (0, part.column), (part.column + part.columns, base.columns)
        left, right = ([take_columns(old, a, b)] if a < b else [] for a, b in edges)
        middle = take_rows(new, index * part.run, (index + 1) * part.run)
        pieces.append(side_by_side([*left, middle, *right]))
    return stack(pieces + ([take_rows(base, done, base.rows)] if done < base.rows else []))


def _stored(view: View, rows: Sequence[Dim], inner: Axis, columns: int) -> Matrix | None:
    outer = list(coalesced(rows))
    group = outer.pop()[0] if outer and outer[-1][1] == 0 else 1
    count, stride = outer.pop() if outer else (1, 0)
    if math.prod(size for size, _ in outer) > _MOST_RUNS or (count > 1 and not stride):
        return None
    starts = (view.layout.offset + each for each in offsets(outer))
    size = count * group, columns
    return stack([Stored(*size, view.source, start, stride, inner, group) for start in starts])


def along(axes: Sequence[Axis], width: int, other: Layout) -> tuple[Axis, Axis] | None:
    """The other layout's dims along the rows and the channels of a matrix with these axes."""
    shape = Layout(0, tuple(axes)).shape
    trailing = zip(reversed(shape), reversed(other.shape), strict=False)
    if len(other.axes) > len(shape) or any(b not in (1, a) for a, b in trailing):
        return None
    if (dims := paired(axes, other.broadcast_to(shape).axes)) is None:
        return None
    rows: list[Dim] = []
    channels: list[Dim] = []
    for size, own, stride in dims:
        for length, step in _cut(((size, own),), width):
            (rows if step >= width else channels).append((length, stride * step // own))
    return coalesced(rows), coalesced(channels)


def table(view: View, like: Window) -> Matrix | None:
    """A tensor that is broadcast against ``like``, with its channels contiguous."""
    columns = like.matrix.columns
    found = along(like.layout.axes, columns, view.layout)
    if found is None or found[1] != ((columns, 1),):
        return None
    return _stored(view, *found, columns)


def vector(view: View, rows: int) -> Stored | None:
    """A gain or a bias, as a table of one row."""
    dims = coalesced(view.layout.dims)
    if len(dims) != 1 or dims[0][1] != 1:
        return None
    return Stored(rows, dims[0][0], view.source, view.layout.offset, 0, dims, rows)


def rope_table(view: View, like: Window) -> Matrix | None:
    """RoPE's ``[..., pairs, 2, 2]`` matrices, for a tensor whose last axis is one head."""
    leading, own = view.layout.axes[:-3], view.layout.axes[-3:]
    found = along(like.layout.axes[:-1], like.matrix.columns, Layout(0, leading))
    if found is None or len(found[1]) > 1 or [*map(len, own)] != [1, 1, 1]:
        return None
    rows, heads = found
    if rows and not rows[-1][1]:
        return None
    inner = (heads[0] if heads and heads[0][1] else (1, 0), *(axis[0] for axis in own))
    return _stored(view, rows, inner, like.matrix.columns)


def finished(matrix: Matrix) -> Matrix | None:
    """The same as something that a kernel computes, or None if it waits to be fused further."""
    match matrix:
        case Rows() | Columns():
            parts = [each for each in map(finished, matrix.parts) if each is not None]
            return replace(matrix, parts=tuple(parts)) if len(parts) == len(matrix.parts) else None
        case Slice():
            return None if finished(matrix.of) != matrix.of else matrix
        case Activated():
            return matrix if matrix.factor == 1 else None
        case Scaled(x=Norm(gain=None, bias=None, scale=None, shift=None) as norm) if (
            isinstance(matrix.table, Stored)
            and matrix.table.is_vector
            and norm.width == norm.columns
        ):
            return replace(norm, gain=matrix.table)
        case Scaled(table=Stored(group=1)):
            return Gated(matrix.rows, matrix.columns, matrix.x, matrix.table)
        case Scaled():
            return None
    return matrix


def exact(use: Use, dtype: object) -> View:
    """Memory that holds the tensor's very values. A matrix is stored in ``dtype``."""
    view = located(use)
    if isinstance(view.source, Value):
        return view
    if use.ref.dtype == dtype and (matrix := finished(view.source)):
        return View(matrix, view.layout)
    return View(use.value, Layout.of(use.ref))


def narrowed(view: View) -> View:
    """A view of a matrix that has nothing but the elements viewed, if there is one."""
    if isinstance(view.source, Matrix) and (found := window_of(view.source, view.layout)):
        return View(*found)
    return view
