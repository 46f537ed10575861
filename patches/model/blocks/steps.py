"""The steps of a block. Each adds its result to a stream, in place, a tile of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional

from ....kernels_native.linear import Quantized, tile_rows
from ....kernels_native.runtime import call_live
from ....kernels_native.tokens import (
    ActivationName,
    Layer,
    Linear,
    LinearShape,
    Norm,
    Operand,
    TokenOps,
    matrix_bytes,
    operand_bytes,
    take_matrix,
    take_operand,
)
from ....kernels_native.util import ceil_div
from .lender import Lender
from .replay import Traces
from .spec import Declined, Span, Stream

#: A tile may always have this many tokens, at which GEMMs reach their full rate.
TILE = 4608


class Tile(NamedTuple):
    stream: Stream
    sample: int
    rows: slice
    #: Its tokens' place among those of all the streams that attend together.
    joint: slice
    x: Tensor
    #: Whether the stream has other tiles, which need the same weights.
    is_one_of_many: bool


def tiles(streams: Sequence[Stream], size: int) -> Iterator[tuple[int, Tile]]:
    """Each with the number of its stream."""
    offset = 0
    for number, stream in enumerate(streams):
        batch, tokens, _ = stream.x.shape
        for sample in range(batch):
            for first in range(0, tokens, size):
                last = min(first + size, tokens)
                rows, joint = slice(first, last), slice(offset + first, offset + last)
                x = stream.x[sample, rows]
                yield number, Tile(stream, sample, rows, joint, x, batch > 1 or tokens > size)
        offset += tokens


def _count(stream: Stream) -> int:
    return stream.x.shape[:2].numel()


def _rows_of(operand: Operand, rows: slice) -> Operand:
    if isinstance(operand, Quantized):
        return Quantized(operand.codes[rows], operand.scales[rows])
    return operand[rows]


class Steps:
    """For one call of one block."""

    def __init__(
        self,
        ops: TokenOps,
        lender: Lender,
        is_spare: Callable[[Tensor], bool],
        traces: Traces | None = None,
    ) -> None:
        self.ops, self.lender, self.tile, self._is_spare = ops, lender, TILE, is_spare
        self._traces = traces
        self._workspace: Tensor | None = None

    def perform(
        self,
        work: Callable[[], None],
        operands: tuple[object, ...],
        layers: Iterable[tuple[nn.Module, Stream]],
        *live: Callable[..., Any],
    ) -> None:
        """Does one step, which depends on nothing but the operands and the layers' weights.

        With every weight at hand it is replayed. Otherwise the bus or the casts set the pace.
        """
        held = None if self._traces is None else self._weights(layers)
        if self._traces is not None and held is not None:
            state = self.ops, self.tile, self.spare_bytes
            self._traces.run(work, (state, operands, held), (self._room, *live), self.ops.device)
        else:
            work()
        self.lender.release()

    def _weights(self, layers: Iterable[tuple[nn.Module, Stream]]) -> list[Linear] | None:
        held = []
        for module, stream in layers:
            if (layer := self.lender.resident(module, _count(stream))) is None:
                return None
            held.append(layer)
        return held

    def resolved(self, stream: Stream) -> tuple[object, ...]:
        """As an operand, with its norm's tensors in place of the module."""
        return stream.x, self.norm(stream.norm), stream.spans

    def writable(self, x: Tensor) -> Tensor:
        """For a block that leaves its input alone: a copy, unless nothing else holds ``x``."""
        if not self._is_spare(x):
            return x.clone(memory_format=torch.contiguous_format)
        # The caller's reference would keep the other layout's memory through the whole block.
        return x if x.is_contiguous() else x.set_(x.contiguous())  # type: ignore[call-overload]

    def require(self, *streams: Tensor) -> None:
        """That the steps take these tokens."""
        batch = len(streams[0])
        for x in streams:
            if (x.dtype, len(x), x.stride(2)) != (self.ops.dtype, batch, 1) or not x.numel():
                raise Declined("the block's inputs are empty, or differ in dtype, batch or layout")

    def room(self, size: int) -> Tensor:
        """The workspace, with at least this many bytes."""
        workspace: Tensor = call_live(self._room, size)
        return workspace

    def _room(self, size: int) -> Tensor:
        if self._workspace is None or len(self._workspace) < size:
            self.free_workspace()
            self._workspace = torch.empty(size, dtype=torch.uint8, device=self.ops.device)
        return self._workspace

    def free_workspace(self) -> None:
        self._workspace = None

    @property
    def spare_bytes(self) -> int:
        """The workspace that earlier steps have left. Tiles may be as large as it holds."""
        return 0 if self._workspace is None else len(self._workspace)

    def tile_size(self, tokens: int, most: int, *gemms: tuple[int, int], group: int = 1) -> int:
        """A tile of whole groups takes fewer launches to gate."""
        if 1 < group <= most // 2 and tokens > most:
            groups = ceil_div(tokens, group)
            return ceil_div(groups, ceil_div(groups, most // group)) * group
        return min(tile_rows(tokens, most, gemms, self.ops.backend.card.multiprocessors), most)

    def operand_bytes(self, tokens: int, channels: int) -> int:
        """In 8 bits or 16, since ComfyUI decides that as it lends each weight."""
        shapes = (LinearShape(channels, 0, quantized) for quantized in (False, True))
        return max(operand_bytes(tokens, shape, self.ops.dtype) for shape in shapes)

    def layer(self, module: nn.Module, tile: Tile, again: bool = False) -> Linear:
        return self.lender.linear(module, _count(tile.stream), again or tile.is_one_of_many)

    def norm(self, norm: Any) -> Norm | None:
        if isinstance(norm, tuple):
            return Norm(*norm)
        if norm is None or isinstance(norm, nn.Identity):
            return None
        # torch's default is that of the dtype in which it sums.
        eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
        kind: Any = "layer" if isinstance(norm, nn.LayerNorm) else "rms"
        return Norm(kind, eps, *self.lender.vectors(norm))

    def operand(self, tile: Tile, norm: Norm | None, layer: Linear, scratch: Tensor) -> Operand:
        """The tile, normalised and modulated, as the layer's GEMM reads it."""
        x = tile.x
        if norm is None:
            return self.ops.operand(x, layer, scratch)
        operand = take_operand(scratch, len(x), layer)
        for rows, span in tile.stream.spans_within(tile.sample, tile.rows):
            own = Norm(*norm[:4], span.scale, span.shift, span.group, rows.start - span.start)
            if rows.stop - rows.start == len(x):
                self.ops.fill(x, layer, operand, norm=own)
            else:
                self.ops.fill(x[rows], layer, _rows_of(operand, rows), norm=own)
        return operand

    def add(self, operand: Operand, layer: Linear, tile: Tile, scratch: Tensor) -> None:
        """Adds the layer's result, times the gate, to the tile."""
        x, spans = tile.x, list(tile.stream.spans_within(tile.sample, tile.rows))
        gate = spans[0][1].gate
        # torch's fp8 GEMM, which has no residual, is faster than ours by more than a pass costs.
        is_fp8 = isinstance(layer, Layer) and layer.is_fp8
        if len(spans) == 1 and (gate is None or gate.dim() == 1) and not is_fp8:
            self.ops.multiply(operand, layer, x, scratch, add=True, gate=gate)
            return
        product, rest = take_matrix(scratch, len(x), x.shape[1], x.dtype)
        self.ops.multiply(operand, layer, product, rest)
        for rows, span in spans:
            self._add_gated(product[rows], span, rows.start - span.start, x[rows])

    def _add_gated(self, values: Tensor, span: Span, first: int, out: Tensor) -> None:
        gate, group = span.gate, span.group
        if gate is None or gate.dim() == 1:
            self.ops.add(values, gate, out)
            return
        # The end of one group, whole groups, and the start of another.
        start = min(-first % group, len(out))
        whole = (len(out) - start) // group
        row, stop = (first + start) // group, start + whole * group
        if start:
            self.ops.add(values[:start], gate[first // group], out[:start])
        if whole:
            sums, terms = (each[start:stop].unflatten(0, (whole, group)) for each in (out, values))
            sums.addcmul_(terms, gate[row : row + whole, None])
        if stop < len(out):
            self.ops.add(values[stop:], gate[row + whole], out[stop:])

    def tables(self, timestep: Tensor, *layers: Any) -> list[Tensor]:
        """Each layer's outputs for the SiLU of a timestep's embedding."""
        x = functional.silu(timestep)
        # A 16-bit layer takes less time to call than to borrow.
        if x.dtype != self.ops.dtype or not all(getattr(y, "quant_format", None) for y in layers):
            return [layer(x) for layer in layers]
        rows = x.reshape(-1, x.shape[-1])
        results = [x.new_empty((*x.shape[:-1], layer.out_features)) for layer in layers]

        def work() -> None:
            scratch = self.room(self.operand_bytes(*rows.shape))
            for module, result in zip(layers, results, strict=True):
                layer = self.lender.linear(module, len(rows), again=False)
                operand = self.ops.operand(rows, layer, scratch)
                self.ops.multiply(operand, layer, result.view(len(rows), -1), scratch)

        stream = Stream(rows[None])
        self.perform(work, (rows, results), [(layer, stream) for layer in layers])
        return results

    def feed_forward(self, stream: Stream, up: Any, activation: ActivationName, down: Any) -> None:
        work = partial(self._feed_forward, stream, up, activation, down)
        self.perform(work, (self.resolved(stream), activation), [(up, stream), (down, stream)])

    def _feed_forward(self, stream: Stream, up: Any, activation: ActivationName, down: Any) -> None:
        ops, dtype = self.ops, self.ops.dtype
        tokens, channels = stream.x.shape[1:]
        wide, hidden = up.out_features, down.in_features
        most = self.spare_bytes // ((wide + hidden + channels + 256) * dtype.itemsize)
        most = tokens if tokens <= self.tile else max(most, self.tile * 4 // 5)
        gemms = (wide, channels), (channels, hidden)
        size = self.tile_size(tokens, most, *gemms, group=stream.group)
        operand_size = self.operand_bytes(size, max(hidden, channels))
        sizes = [matrix_bytes(size, wide, dtype), operand_size, matrix_bytes(size, channels, dtype)]
        for_hidden, for_operand, for_product = self.room(sum(sizes))[: sum(sizes)].split(sizes)
        norm = self.norm(stream.norm)
        for _, tile in tiles([stream], size):
            comfy.ops.run_every_op()
            layer = self.layer(up, tile)
            operand = self.operand(tile, norm, layer, for_operand)
            values, _ = take_matrix(for_hidden, len(tile.x), wide, dtype)
            gated = ops.swiglu(operand, [layer], values) if activation == "swiglu" else None
            if gated is None:
                ops.multiply(operand, layer, values, for_product)
            layer = self.layer(down, tile)
            if gated is None:
                operand = ops.operand(values, layer, for_operand, activation=activation)
            else:
                operand = ops.operand(gated, layer, for_operand)
            self.add(operand, layer, tile, for_product)
