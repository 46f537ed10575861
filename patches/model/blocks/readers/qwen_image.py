"""Qwen-Image: a text and an image stream with weights of their own, which attend as one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import comfy.ldm.qwen_image.model as home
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
    Span,
    Stream,
    joint_turns,
    without_patches,
)
from ..steps import Steps


def _streams(x: Tensor, norms: tuple[Any, Any], tables: Tensor, cut: int | None) -> list[Stream]:
    """From ``cut`` on, tokens are a reference image's, and take the tables' second half."""
    batch, tokens, channels = x.shape
    ends = [(0, tokens)] if cut is None else [(0, cut), (cut, tokens)]
    rows = tables.view(len(ends), -1, 2, 3, channels).expand(-1, batch, -1, -1, -1)

    def spans(sample: int, step: int) -> list[Span]:
        own = zip(ends, rows[:, sample, step], strict=True)
        return [Span(a, b, shift, scale, gate) for (a, b), (shift, scale, gate) in own if a < b]

    return [Stream(x, norms[n], [spans(sample, n) for sample in range(batch)]) for n in (0, 1)]


def _run(
    steps: Steps,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Tensor,
    timestep_zero_index: int | None = None,
    transformer_options: Mapping[str, Any] = NO_OPTIONS,
) -> tuple[Tensor, Tensor]:
    without_patches(transformer_options, "attn1_patch")
    steps.require(hidden_states, encoder_hidden_states)
    own, cut = block.attn, timestep_zero_index
    image, text = steps.writable(hidden_states), steps.writable(encoder_hidden_states)
    text_turn, image_turn = joint_turns(image_rotary_emb, text, image)
    function = home.optimized_attention_masked
    seam = Seam.of(function, own.heads, own.dim_head, transformer_options, True)
    if encoder_hidden_states_mask is not None:
        mask = image.new_zeros(len(image), 1, text.shape[1] + image.shape[1])
        mask[:, 0, : text.shape[1]] = encoder_hidden_states_mask
        seam = seam._replace(mask=mask)

    image_tables, tables = steps.tables(temb, block.img_mod[1], block.txt_mod[1])
    images = _streams(image, (block.img_norm1, block.img_norm2), image_tables, cut)
    tables = tables if cut is None else tables.chunk(2)[0]
    texts = _streams(text, (block.txt_norm1, block.txt_norm2), tables, None)
    text_q, text_k = (own.add_q_proj, own.norm_added_q), (own.add_k_proj, own.norm_added_k)
    queries = [
        Queries(texts[0], Projection(*text_q, text_turn), own.to_add_out),
        Queries(images[0], Projection(own.to_q, own.norm_q, image_turn), own.to_out[0]),
    ]
    keys = [
        Keys(texts[0], Projection(*text_k, text_turn), Projection(own.add_v_proj)),
        Keys(images[0], Projection(own.to_k, own.norm_k, image_turn), Projection(own.to_v)),
    ]
    attend(steps, queries, keys, seam)
    for stream, net in ((images[1], block.img_mlp.net), (texts[1], block.txt_mlp.net)):
        steps.feed_forward(stream, net[0].proj, "gelu_tanh", net[2])
    return text, image


def _twin(block: Any) -> nn.Module:
    twin: nn.Module = type(block)(32, 2, 16, operations=nn)
    return twin


def _example(twin: Any, draw: Draw) -> dict[str, Any]:
    return {
        "hidden_states": draw(2, 9, 32),
        "encoder_hidden_states": draw(2, 4, 32),
        "encoder_hidden_states_mask": draw(2, 4),
        "temb": draw(4, 32),
        "image_rotary_emb": draw.rotations(1, 1, 13, 8),
        "timestep_zero_index": 6,
    }


READER = Reader("Qwen-Image", (_run,), _twin, _example, is_video=False)
