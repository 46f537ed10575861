"""MiniMax H3: text, audio and video are one sequence, whose segments differ in modulation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import comfy.ldm.minimax.model as home
import torch
from torch import Tensor, nn

from ..attending import attend
from ..spec import NO_OPTIONS, Draw, Reader, Seam, Span, Stream, from_one_layer, turn
from ..steps import Steps


def _run(
    steps: Steps,
    block: Any,
    x: Tensor,
    t_emb: Tensor,
    mod_segments: Sequence[tuple[int, int, int | Tensor]],
    rope_freqs: Tensor | None,
    transformer_options: Mapping[str, Any] = NO_OPTIONS,
) -> Tensor:
    tokens, own, rope = x[None], block.attn, turn(rope_freqs, "split", len(x))
    steps.require(tokens)
    seam = Seam.of(home.optimized_attention, own.heads, own.head_dim, transformer_options, True)
    tables = block.adaln_proj(t_emb)

    def stream(norm: nn.Module, shift: Tensor, scale: Tensor, gate: Tensor) -> Stream:
        spans = [
            Span(start, stop, shift, scale, gate, picks=row)
            if isinstance(row, Tensor)
            else Span(start, stop, shift[row], scale[row], gate[row])
            for start, stop, row in mod_segments
            if start < stop
        ]
        return Stream(tokens, norm, [spans])

    first, norms = stream(block.norm1, *tables[:3]), (own.q_norm, own.k_norm)
    queries, keys = from_one_layer(first, own.qkv_proj, norms, rope, own.out_proj, seam)
    attend(steps, [queries], [keys], seam)
    steps.feed_forward(stream(block.norm2, *tables[3:]), block.mlp.fc1, "swiglu", block.mlp.fc2)
    return x


def _twin(block: Any) -> nn.Module:
    twin: nn.Module = type(block)(24, 2, 32, 40, 8, 1e-5, 1e-5, operations=nn)
    return twin


def _example(twin: Any, draw: Draw) -> dict[str, Any]:
    segments = [(0, 3, 1), (3, 5, 5), (5, 9, 0), (9, 12, torch.tensor([3, 0, 3]))]
    rope = draw.rotations(1, 12, 1, 8)
    return {"x": draw(12, 24), "t_emb": draw(2, 8), "mod_segments": segments, "rope_freqs": rope}


READER = Reader("MiniMax H3", (_run,), _twin, _example)
