"""The words in which a reader describes a block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ....kernels_native.tokens import ActivationName, Rope, RopeAxis
from ....kernels_native.util import ceil_div

NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})


class Declined(Exception):
    """Says why a call is left to ComfyUI's block. A reader raises it before its first step."""


class Span(NamedTuple):
    """Tokens of one sample that share their modulation.

    The tables are ``[channels]``, or else have a row for each ``group`` tokens, or are picked from
    by ``picks``, which has a row number for each token.
    """

    start: int
    stop: int
    shift: Tensor | None = None
    scale: Tensor | None = None
    gate: Tensor | None = None
    group: int = 1
    picks: Tensor | None = None

    def within(self, rows: slice) -> Span:
        """Counted from the first of ``rows``. It starts before them if their first group does."""
        first, last = max(rows.start, self.start), min(rows.stop, self.stop)
        if self.picks is None:
            return self._replace(start=self.start - rows.start, stop=last - rows.start)
        picked = self.picks[first - self.start : last - self.start]
        shift, scale, gate = (table if table is None else table[picked] for table in self[2:5])
        return Span(first - rows.start, last - rows.start, shift, scale, gate)


class Stream(NamedTuple):
    """Tokens as one step reads them, and how it adds its result to them."""

    x: Tensor  #: ``[batch, tokens, channels]``
    #: A norm of ComfyUI's, or the kind and epsilon of one without parameters.
    norm: nn.Module | tuple[Literal["rms", "layer"], float] | None = None
    #: For each sample, spans that cover it.
    spans: Sequence[Sequence[Span]] | None = None

    @property
    def group(self) -> int:
        return self.spans[0][0].group if self.spans else 1

    def spans_within(self, sample: int, rows: slice) -> Iterator[tuple[slice, Span]]:
        """Each span that ``rows`` meet, and which of them it covers."""
        for span in self.spans[sample] if self.spans else [Span(0, self.x.shape[1])]:
            if span.start < rows.stop and rows.start < span.stop:
                span = span.within(rows)
                yield slice(max(span.start, 0), span.stop), span


def modulated(x: Tensor, norm: Any, shift: Tensor, scale: Tensor, gate: Tensor | None) -> Stream:
    """From tables of ``[batch or 1, groups or 1, channels]``. The last group may be short."""
    batch, tokens, _ = x.shape
    tables = [shift, scale] if gate is None else [shift, scale, gate]
    group = ceil_div(tokens, max(table.shape[1] for table in tables))

    def span(sample: int) -> Span:
        own = (table[sample % len(table)] for table in tables)
        shift, scale, *gate = (rows[0] if len(rows) == 1 else rows for rows in own)
        return Span(0, tokens, shift, scale, gate[0] if gate else None, group)

    return Stream(x, norm, [[span(sample)] for sample in range(batch)])


class Turn(NamedTuple):
    """RoPE, from ComfyUI's rotation matrices."""

    #: ``[batch or 1, tokens, heads or 1, pairs, 2, 2]``
    matrices: Tensor
    pairing: Literal["split", "adjacent"]

    def of(self, sample: int, rows: slice) -> Tensor:
        return self.matrices[sample % len(self.matrices), rows]

    def rope(self, sample: int, rows: slice) -> Rope:
        cos, sin = self.of(sample, rows)[:, 0, :, :, 0].unbind(2)
        return Rope(self.pairing, (RopeAxis(cos, sin),))


def turn(
    matrices: Tensor | None, pairing: Literal["split", "adjacent"], tokens: int
) -> Turn | None:
    if matrices is None:
        return None
    shape = matrices.shape
    if len(shape) != 6 or shape[1] != tokens or shape[4:] != (2, 2):
        raise Declined("the RoPE table does not have a rotation for each token")
    return Turn(matrices, pairing)


def joint_turns(matrices: Tensor | None, *streams: Tensor) -> list[Turn | None]:
    """For streams that follow each other in a table of ``[batch, 1, tokens, pairs, 2, 2]``."""
    if matrices is None:
        return [None for _ in streams]
    counts, matrices = [x.shape[1] for x in streams], matrices.transpose(1, 2)
    turn(matrices, "adjacent", sum(counts))
    return [Turn(part, "adjacent") for part in matrices.split(counts, 1)]


class Projection(NamedTuple):
    """What makes q, k or v of a stream. Its norm spans one head or all, going by its size."""

    layer: nn.Module
    norm: nn.Module | None = None
    turn: Turn | None = None
    #: Where the layer makes other things too, the first of its outputs that are this.
    first: int | None = None


class Queries(NamedTuple):
    stream: Stream
    q: Projection
    out: Any
    #: Twice the sigmoid of this layer's outputs scales the heads' results.
    head_gates: nn.Module | None = None
    #: A feed-forward's first layer and activation, whose result ``out`` takes after attention's.
    beside: tuple[Projection, ActivationName] | None = None


class Keys(NamedTuple):
    stream: Stream
    k: Projection
    v: Projection


class Seam(NamedTuple):
    """How ComfyUI's block calls attention."""

    function: Callable[..., Tensor]
    heads: int
    width: int
    options: Mapping[str, Any]
    #: Whether it passes ``[batch, heads, tokens, width]``.
    is_by_head: bool = False
    mask: Any = None
    precision: Any = None

    @staticmethod
    def of(
        function: Any, heads: int, width: int, options: Mapping[str, Any], is_by_head: bool = False
    ) -> Seam:
        if heads % 2:
            raise Declined("the block has an odd number of heads")
        return Seam(function, heads, width, options, is_by_head)

    def call(self, q: Tensor, k: Tensor, v: Tensor, is_precise: bool) -> Tensor:
        keywords: dict[str, Any] = {"mask": self.mask, "transformer_options": self.options}
        if is_precise:
            keywords["low_precision_attention"] = False
        if self.precision is not None:
            keywords["attn_precision"] = self.precision
        if self.is_by_head:
            keywords["skip_reshape"] = True
        given = (x.transpose(1, 2) if self.is_by_head else x.flatten(2) for x in (q, k, v))
        return self.function(*given, self.heads, **keywords).reshape(q.shape)


def from_one_layer(
    stream: Stream,
    layer: nn.Module,
    norms: tuple[nn.Module, nn.Module],
    rope: Turn | None,
    out: nn.Module,
    seam: Seam,
) -> tuple[Queries, Keys]:
    """Where one layer's outputs are all q, all k and all v."""
    inner = seam.heads * seam.width
    q, k = (Projection(layer, norm, rope, number * inner) for number, norm in enumerate(norms))
    return Queries(stream, q, out), Keys(stream, k, Projection(layer, first=2 * inner))


def without_patches(options: Mapping[str, Any], *names: str) -> None:
    """The names are those of the patches that ComfyUI's block applies."""
    if used := options.get("patches", {}).keys() & names:
        raise Declined(f"another node patches the block's inside ({', '.join(sorted(used))})")


class Draw:
    """Seeded tensors for an example."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator)

    def rotations(self, *size: int) -> Tensor:
        angles = self(*size)
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


class Reader(NamedTuple):
    name: str
    #: Each takes the steps and the block, then the arguments of the block's ``forward``. There is
    #: one for each thing that a version of ComfyUI has computed, and the check finds which applies.
    runs: tuple[Callable[..., Any], ...]
    #: A small block of the same form as the one given, on ``torch.nn``'s layers.
    twin: Callable[[Any], nn.Module]
    #: Keywords for a twin's ``forward``, given the twin.
    example: Callable[[Any, Draw], dict[str, Any]]
    #: Whether the model's tokens are so many that tiles lower its peak.
    is_video: bool = True
