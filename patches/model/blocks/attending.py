"""A block's attention step, from its norm to its residual.

Only keys and values are held for all tokens. Queries go through projection, attention and the
output layer tile by tile, unless attention is not Halo's exact one, and must see them all at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor, nn

from ....kernels_native.runtime import call_live
from ....kernels_native.tokens import (
    Dense,
    HeadNorm,
    Norm,
    NormedTurn,
    matrix_bytes,
    share_operand,
    some_outputs,
    take_matrix,
)
from ..attention import in_place_of
from .spec import Keys, Projection, Queries, Seam, Stream
from .steps import Steps, Tile, tiles

#: A long stream is cut into at least this many tiles.
_TILES = 7
#: In least tiles. Attention's result is not the workspace's, so even spare room has a price.
_LARGEST = 4
#: ``tile_rows`` counts this many columns to a thread block, and attention's has one head.
_HEAD_COLUMNS = 256

_Outputs = list[tuple[Projection, Tensor]]


def attend(
    steps: Steps,
    queries: Sequence[Queries],
    keys: Sequence[Keys],
    seam: Seam,
    precise_keys: Keys | None = None,
) -> None:
    """Streams attend as one sequence. ``precise_keys`` have a softmax of their own, never in
    8 bits, whose result is added."""
    key_sets = [keys, [precise_keys]] if precise_keys else [keys]
    own = in_place_of(seam.function, seam.options) if seam.mask is None else None
    way = _Way(seam.heads, seam.width, bool(own), bool(own and own.takes_int8(_tokens(keys))))

    def softmax(q: Tensor, k: Tensor, v: Tensor, is_precise: bool) -> Tensor:
        if own:
            return own.attend(q, k, v, None, is_precise, is_spare=precise_keys is None)
        return seam.call(q, k, v, is_precise)

    def work() -> None:
        _Attending(steps, queries, key_sets, way, softmax).run()

    layers: list[tuple[nn.Module, Stream]] = []
    streams: dict[int, object] = {}

    def resolved(side: Queries | Keys) -> object:
        stream, made = side.stream, _projections(side)
        layers.extend((each.layer, stream) for each in made)
        if id(stream) not in streams:
            streams[id(stream)] = steps.resolved(stream)
        activation = side.beside[1] if isinstance(side, Queries) and side.beside else None
        return streams[id(stream)], [(steps.norm(p.norm), *p[2:]) for p in made], activation

    every: list[Sequence[Queries | Keys]] = [queries, *key_sets]
    sides = [[*map(resolved, each)] for each in every]
    steps.perform(work, (way, sides), layers, softmax, _rotate)


class _Way(NamedTuple):
    heads: int
    width: int
    #: Whether attention is Halo's.
    is_own: bool
    is_int8: bool


def _projections(side: Queries | Keys) -> list[Projection]:
    if isinstance(side, Keys):
        return [side.k, side.v]
    gates = [] if side.head_gates is None else [Projection(side.head_gates)]
    return [side.q, Projection(side.out), *gates, *(side.beside or ())[:1]]


def _rotate(x: Tensor, matrices: Tensor, is_split: bool) -> None:
    kitchen = comfy.quant_ops.ck
    (kitchen.apply_rope_split_half1_ if is_split else kitchen.apply_rope1_)(x, matrices)


def _is_plain_rms(norm: Norm) -> bool:
    return norm.kind == "rms" and norm.bias is None


def _tokens(sides: Sequence[Queries | Keys]) -> int:
    return sum(side.stream.x.shape[1] for side in sides)


class _Attending:
    def __init__(
        self,
        steps: Steps,
        queries: Sequence[Queries],
        key_sets: list[Sequence[Keys]],
        way: _Way,
        softmax: Callable[[Tensor, Tensor, Tensor, bool], Tensor],
    ) -> None:
        self._steps, self._queries, self._key_sets = steps, queries, key_sets
        self._way, self._softmax = way, softmax
        self._inner = inner = way.heads * way.width
        tokens, keys = _tokens(queries), _tokens(key_sets[0])
        most = max(steps.tile, max(tokens, keys) // _TILES)
        x, gemms, group = queries[0].stream.x, [(inner, inner)] * 2, queries[0].stream.group
        # Beside its keys and values, a tile needs queries, an operand and perhaps a product.
        held = 2 * len(x) * sum(map(_tokens, key_sets)) * inner
        channels = max(x.shape[2], key_sets[0][0].stream.x.shape[2], inner)
        a_token = inner + channels + (x.shape[2] if x.shape[2] > inner else 0)
        fitting = (steps.spare_bytes // x.element_size() - held) // a_token
        most = max(most, min(fitting, _LARGEST * steps.tile))
        attention = way.heads * _HEAD_COLUMNS, 4 * keys
        self._size = steps.tile_size(tokens, most, attention, *gemms, group=group)
        self._key_size = steps.tile_size(keys, most, *gemms)
        self._is_whole = not way.is_own or way.is_int8 or tokens <= self._size
        if self._is_whole:
            self._size = steps.tile_size(tokens, most, *gemms, group=group)
        self._divide_workspace()

    def _divide_workspace(self) -> None:
        steps, queries, inner = self._steps, self._queries, self._inner
        dtype, batch = steps.ops.dtype, len(queries[0].stream.x)
        shapes = [(batch, _tokens(queries)) if self._is_whole else (1, self._size)]
        shapes += [(batch, _tokens(sides)) for sides in self._key_sets for _ in "kv"]
        sizes = [matrix_bytes(samples * tokens, inner, dtype) for samples, tokens in shapes]

        keyed = (side.stream for sides in self._key_sets for side in sides)
        channels = max(stream.x.shape[2] for stream in (*keyed, *(s.stream for s in queries)))
        joined = max(side.out.in_features for side in queries)
        operand = steps.operand_bytes(max(self._size, self._key_size), max(channels, joined))
        # Beside attention's result go a feed-forward's activations, and its first layer's outputs.
        beside = matrix_bytes(self._size, 3 * joined, dtype) if joined > inner else 0
        # Another node's attention may keep what it is given, which is then not the workspace's.
        held = sum(sizes) if self._way.is_own else 0
        # A tile's product takes the place of the queries, unless 8-bit attention's result does.
        product = matrix_bytes(self._size, queries[0].stream.x.shape[2], dtype)
        is_reused = self._way.is_own and not self._way.is_int8 and product <= sizes[0]
        parts = [held, operand, beside, 0 if is_reused else product]
        room, self._scratch, self._beside, rest = steps.room(sum(parts))[: sum(parts)].split(parts)
        self._for_product = room if is_reused else rest

        matrices = []
        for samples, tokens in shapes:
            if self._way.is_own:
                matrix, room = take_matrix(room, samples * tokens, inner, dtype)
            else:
                matrix = self._scratch.new_empty((samples * tokens, inner), dtype=dtype)
            matrices.append(matrix.view(samples, tokens, inner))
        self._q, *kv = matrices
        self._kv = list(zip(kv[::2], kv[1::2], strict=True))
        has_gates = queries[0].head_gates is not None
        self._gates = self._q.new_empty((*shapes[0], self._way.heads)) if has_gates else None

    def run(self) -> None:
        queries, streams = self._queries, [side.stream for side in self._queries]
        # Then one pass over a tile serves q, k and v.
        is_shared = self._is_whole and [*map(id, streams)] == [
            id(side.stream) for side in self._key_sets[0]
        ]
        for sides, (k, v) in zip(self._key_sets, self._kv, strict=True):
            for number, tile in tiles([side.stream for side in sides], self._key_size):
                keys, place = sides[number], (tile.sample, tile.joint)
                has_queries = is_shared and sides is self._key_sets[0]
                outputs = self._query_outputs(queries[number], *place) if has_queries else []
                self._project(tile, [*outputs, (keys.k, k[place]), (keys.v, v[place])])

        parts = [(queries[number], tile) for number, tile in tiles(streams, self._size)]
        if self._is_whole:
            for side, tile in [] if is_shared else parts:
                self._project(tile, self._query_outputs(side, tile.sample, tile.joint))
            values = self._results(self._q, slice(None))
            for side, tile in parts:
                self._finish(side, tile, values[tile.sample, tile.joint])
        else:
            for side, tile in parts:
                rows, sample = slice(len(tile.x)), slice(tile.sample, tile.sample + 1)
                self._project(tile, self._query_outputs(side, 0, rows))
                self._finish(side, tile, self._results(self._q[:, rows], sample)[0])

    def _query_outputs(self, side: Queries, sample: int, rows: slice) -> _Outputs:
        outputs = [(side.q, self._q[sample, rows])]
        if self._gates is not None and side.head_gates is not None:
            outputs.append((Projection(side.head_gates), self._gates[sample, rows]))
        return outputs

    def _project(self, tile: Tile, outputs: _Outputs) -> None:
        """Layers that quantize alike share one pass over the tile."""
        comfy.ops.run_every_op()
        steps = self._steps
        norm, last, operand = steps.norm(tile.stream.norm), None, None
        for projection, out in outputs:
            first = projection.first
            layer = steps.layer(projection.layer, tile, again=first is not None)
            if first is not None:
                layer = some_outputs(layer, slice(first, first + out.shape[1]))
            if last is None or operand is None or not share_operand(last, layer):
                last, operand = layer, steps.operand(tile, norm, layer, self._scratch)
            steps.ops.multiply(operand, layer, out, self._scratch)
            if projection.norm is not None or projection.turn is not None:
                self._norm_and_turn(out, projection, tile)

    def _norm_and_turn(self, out: Tensor, of: Projection, tile: Tile) -> None:
        ops, width = self._steps.ops, self._way.width
        norm, head_norm, rope = self._steps.norm(of.norm), None, None
        if norm is not None and norm.gain is not None and len(norm.gain) == width:
            head_norm = HeadNorm(norm.eps, norm.gain, norm.gain)
        elif norm is not None and of.turn is not None and _is_plain_rms(norm):
            matrices = of.turn.of(tile.sample, tile.rows)
            turn = NormedTurn(norm.eps, norm.gain, matrices, of.turn.pairing)
            ops.norm_turn(out.view(len(out), -1, 2 * matrices.shape[2]), turn)
            return
        elif norm is not None:
            ops.norm(out, norm, out)
        is_shared = of.turn is not None and of.turn.matrices.shape[2] == 1
        if of.turn is not None and is_shared:
            rope = of.turn.rope(tile.sample, tile.rows)
        if head_norm or rope:
            # The op takes q and k together, and two halves of the heads do as well.
            first, second = out.view(len(out), 2, -1, width).unbind(1)
            ops.norm_rope(first, second, head_norm, rope)
        if of.turn is not None and not is_shared:
            matrices = of.turn.of(tile.sample, tile.rows)
            by_head = out.view(1, len(out), matrices.shape[1], -1)
            call_live(_rotate, by_head, matrices[None], of.turn.pairing == "split")

    def _results(self, q: Tensor, samples: slice) -> Tensor:
        def result(number: int) -> Tensor:
            k, v = self._kv[number]
            by_head = (x.unflatten(2, (self._way.heads, -1)) for x in (q, k[samples], v[samples]))
            attended: Tensor = call_live(self._softmax, *by_head, number > 0)
            return attended

        total = result(0)
        spare = total if self._way.is_own else None  # another node's attention may keep its result
        if len(self._kv) > 1:
            total = torch.add(total, result(1), out=spare)
        if self._gates is not None:
            gates = self._gates[:, : q.shape[1], :, None].sigmoid().mul_(2)
            total = torch.mul(total, gates, out=spare)
        return total.flatten(2).contiguous()

    def _finish(self, side: Queries, tile: Tile, values: Tensor) -> None:
        steps = self._steps
        if side.beside is not None:
            values = self._joined(side, tile, values)
        layer = steps.layer(side.out, tile)
        steps.add(steps.ops.operand(values, layer, self._scratch), layer, tile, self._for_product)

    def _joined(self, side: Queries, tile: Tile, values: Tensor) -> Tensor:
        assert side.beside is not None
        (projection, activation), tokens = side.beside, len(values)
        joined, rest = take_matrix(self._beside, tokens, side.out.in_features, values.dtype)
        attended, activated = joined[:, : self._inner], joined[:, self._inner :]
        wide = activated.shape[1] * (2 if activation == "swiglu" else 1)
        hidden, _ = take_matrix(rest, tokens, wide, values.dtype)
        self._project(tile, [(projection, hidden)])
        self._steps.ops.fill(hidden, Dense(activated), activated, activation=activation)
        attended.copy_(values)
        return joined
