"""Wan 2.1 and 2.2: self-attention, attention to the text and perhaps an image, a feed-forward."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import comfy.ldm.wan.model as home
from comfy.model_management import cast_to
from torch import Tensor, nn

from ..attending import attend
from ..spec import (
    NO_OPTIONS,
    Draw,
    Keys,
    Projection,
    Queries,
    Reader,
    Seam,
    Stream,
    modulated,
    turn,
    without_patches,
)
from ..steps import Steps


def _run(
    steps: Steps,
    block: Any,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    context_img_len: int | None = 257,
    transformer_options: Mapping[str, Any] = NO_OPTIONS,
) -> Tensor:
    without_patches(transformer_options, "attn1_patch", "attn2_patch")
    own, cross, rope = block.self_attn, block.cross_attn, turn(freqs, "adjacent", x.shape[1])
    seam = Seam.of(home.optimized_attention, own.num_heads, own.head_dim, transformer_options)
    x, image = steps.writable(x), None
    if hasattr(cross, "k_img"):
        tokens, context = context[:, :context_img_len], context[:, context_img_len:]
        steps.require(x, tokens)
        k, v = Projection(cross.k_img, cross.norm_k_img), Projection(cross.v_img)
        image = Keys(Stream(tokens), k, v)
    steps.require(x, context)
    tables = cast_to(block.modulation, dtype=x.dtype, device=x.device) + e
    tables = (tables if e.dim() == 4 else tables[:, None]).unbind(2)

    stream = modulated(x, block.norm1, *tables[:3])
    queries = Queries(stream, Projection(own.q, own.norm_q, rope), own.o)
    keys = Keys(stream, Projection(own.k, own.norm_k, rope), Projection(own.v))
    attend(steps, [queries], [keys], seam)

    queries = Queries(Stream(x, block.norm3), Projection(cross.q, cross.norm_q), cross.o)
    keys = Keys(Stream(context), Projection(cross.k, cross.norm_k), Projection(cross.v))
    attend(steps, [queries], [keys], seam, precise_keys=image)

    stream = modulated(x, block.norm2, *tables[3:])
    steps.feed_forward(stream, block.ffn[0], "gelu_tanh", block.ffn[2])
    return x


def _run_vace(
    steps: Steps,
    block: Any,
    c: Tensor,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    context_img_len: int | None = 257,
    transformer_options: Mapping[str, Any] = NO_OPTIONS,
) -> tuple[Tensor, Tensor]:
    if block.block_id == 0:
        c = block.before_proj(c).add_(x)
    c = _run(steps, block, c, e, freqs, context, context_img_len, transformer_options)
    steps.free_workspace()
    return block.after_proj(c), c


def _twin(block: Any) -> nn.Module:
    kind = "i2v_cross_attn" if hasattr(block.cross_attn, "k_img") else "t2v_cross_attn"
    form = {"qk_norm": block.qk_norm, "cross_attn_norm": block.cross_attn_norm}
    if hasattr(block, "block_id"):
        form["block_id"] = block.block_id
    twin: nn.Module = type(block)(kind, 32, 48, 2, **form, operation_settings={"operations": nn})
    return twin


def _example(twin: Any, draw: Draw) -> dict[str, Any]:
    # Three timesteps, of which the last has fewer tokens.
    given = {"x": draw(2, 11, 32), "e": draw(2, 3, 6, 32), "context": draw(2, 7, 32)}
    control = {"c": draw(2, 11, 32)} if hasattr(twin, "block_id") else {}
    return given | control | {"freqs": draw.rotations(1, 11, 1, 8), "context_img_len": 3}


READER = Reader("Wan", (_run,), _twin, _example)
VACE_READER = Reader("VACE", (_run_vace,), _twin, _example)
