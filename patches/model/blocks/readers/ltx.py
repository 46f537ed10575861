"""LTX-2: a video and an audio stream, which attend to themselves, their texts and each other."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Final

import comfy.ldm.lightricks.av_model as home
import comfy.ldm.lightricks.model as parts
import comfy.ldm.modules.attention as host
from torch import Tensor, nn

from ..attending import attend
from ..spec import (
    NO_OPTIONS,
    Declined,
    Draw,
    Keys,
    Projection,
    Queries,
    Reader,
    Seam,
    Stream,
    Turn,
    modulated,
    turn,
)
from ..steps import Steps

_NORM: Final = ("rms", 1e-6)


def _per_frame(timestep: Any) -> Tensor:
    """``[batch, frames or tokens, channels]``"""
    return timestep.data if isinstance(timestep, home.CompressedTimestep) else timestep


def _tables(table: Tensor, timestep: Any, rows: slice) -> tuple[Tensor, ...]:
    values = _per_frame(timestep).unflatten(2, (len(table), -1))
    return (table[rows].to(values) + values[:, :, rows]).unbind(2)


def _turn(pe: tuple[Tensor, bool] | None, x: Tensor) -> Turn | None:
    return pe and turn(pe[0], "split" if pe[1] else "adjacent", x.shape[1])


def _with_guides(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any, **keywords: Any) -> Tensor:
    precision, options = keywords.get("attn_precision"), keywords["transformer_options"]
    result: Tensor = parts._attention_with_guide_mask(q, k, v, heads, mask, precision, options)
    return result


def _attend(
    steps: Steps,
    options: Mapping[str, Any],
    layers: Any,
    streams: tuple[Stream, Stream],
    turns: tuple[Turn | None, Turn | None] = (None, None),
    mask: Any = None,
) -> None:
    function = host.optimized_attention if isinstance(mask, Tensor | None) else _with_guides
    seam = Seam(
        function, layers.heads, layers.dim_head, options, False, mask, layers.attn_precision
    )
    q, k = Projection(layers.to_q, layers.q_norm, turns[0]), (layers.to_k, layers.k_norm, turns[1])
    queries = Queries(streams[0], q, layers.to_out[0], layers.to_gate_logits)
    attend(steps, [queries], [Keys(streams[1], Projection(*k), Projection(layers.to_v))], seam)


def _run(
    steps: Steps,
    block: Any,
    x: tuple[Tensor, Tensor],
    v_context: Any = None,
    a_context: Any = None,
    attention_mask: Tensor | None = None,
    v_timestep: Any = None,
    a_timestep: Any = None,
    v_pe: Any = None,
    a_pe: Any = None,
    v_cross_pe: Any = None,
    a_cross_pe: Any = None,
    v_cross_scale_shift_timestep: Any = None,
    a_cross_scale_shift_timestep: Any = None,
    v_cross_gate_timestep: Any = None,
    a_cross_gate_timestep: Any = None,
    transformer_options: Mapping[str, Any] = NO_OPTIONS,
    self_attention_mask: Any = None,
    v_prompt_timestep: Any = None,
    a_prompt_timestep: Any = None,
    *,
    audio_sees_new_video: bool,
) -> tuple[Tensor, Tensor]:
    (video, audio), options = x, transformer_options
    has_audio = audio.numel() > 0
    if not options.get("run_vx", True) or options.get("stg_skip_self_attn"):
        raise Declined("the sampler leaves out a part of the block")
    steps.require(video, v_context, *([audio, a_context] if has_audio else []))
    if block.attn1.heads % 2 or block.audio_attn1.heads % 2:
        raise Declined("the block has an odd number of heads")
    runs_audio = has_audio and options.get("run_ax", True)
    v_turn = _turn(v_pe, video)
    cross_timesteps = {
        "video": (v_cross_scale_shift_timestep, v_cross_gate_timestep),
        "audio": (a_cross_scale_shift_timestep, a_cross_gate_timestep),
    }
    if has_audio:
        a_turn, turns = _turn(a_pe, audio), (_turn(v_cross_pe, video), _turn(a_cross_pe, audio))
        for timesteps in cross_timesteps.values():
            if len({_per_frame(each).shape[1] for each in timesteps} - {1}) > 1:
                raise Declined("a stream's gates and scales have unlike timesteps")
    attention = partial(_attend, steps, options)

    def alone(prefix: str, x: Tensor, timestep: Any, rope: Turn | None, mask: Any) -> None:
        table = getattr(block, f"{prefix}scale_shift_table")
        stream = modulated(x, _NORM, *_tables(table, timestep, slice(3)))
        attention(getattr(block, f"{prefix}attn1"), (stream, stream), (rope, rope), mask)

    def to_text(prefix: str, x: Tensor, timestep: Any, text: Tensor, text_timestep: Any) -> None:
        stream = Stream(x, _NORM)
        if block.cross_attention_adaln:
            table = getattr(block, f"{prefix}scale_shift_table")
            stream = modulated(x, _NORM, *_tables(table, timestep, slice(6, 9)))
            table = getattr(block, f"{prefix}prompt_scale_shift_table")
            shift, scale = _tables(table, text_timestep, slice(2))
            text = shift.addcmul(text, 1 + scale)
        attention(getattr(block, f"{prefix}attn2"), (stream, Stream(text)), mask=attention_mask)

    def crossing(x: Tensor, side: str, rows: slice) -> Stream:
        table = getattr(block, f"scale_shift_table_a2v_ca_{side}")
        timestep, gate_timestep = cross_timesteps[side]
        scale, shift = _tables(table[:4], timestep, rows)
        return modulated(x, _NORM, shift, scale, *_tables(table[4:], gate_timestep, slice(1)))

    def to_audio(audio: Tensor) -> None:
        if has_audio and options.get("a2v_cross_attn", True):
            streams = crossing(video, "video", slice(2)), crossing(audio, "audio", slice(2))
            attention(block.audio_to_video_attn, streams, turns)

    def to_video() -> None:
        if runs_audio and options.get("v2a_cross_attn", True):
            streams = crossing(audio, "audio", slice(2, 4)), crossing(video, "video", slice(2, 4))
            attention(block.video_to_audio_attn, streams, turns[::-1])

    def feed_forward(prefix: str, x: Tensor, timestep: Any) -> None:
        table, net = getattr(block, f"{prefix}scale_shift_table"), getattr(block, f"{prefix}ff").net
        stream = modulated(x, _NORM, *_tables(table, timestep, slice(3, 6)))
        steps.feed_forward(stream, net[0].proj, "gelu_tanh", net[2])

    alone("", video, v_timestep, v_turn, self_attention_mask)
    to_text("", video, v_timestep, v_context, v_prompt_timestep)
    if runs_audio:
        alone("audio_", audio, a_timestep, a_turn, None)
        to_text("audio_", audio, a_timestep, a_context, a_prompt_timestep)
    if audio_sees_new_video:
        to_audio(audio)
        to_video()
    else:
        before = audio.clone()
        to_video()
        to_audio(before)
    feed_forward("", video, v_timestep)
    if runs_audio:
        feed_forward("audio_", audio, a_timestep)
    return video, audio


def _twin(block: Any) -> nn.Module:
    form = {
        "apply_gated_attention": block.attn1.to_gate_logits is not None,
        "cross_attention_adaln": block.cross_attention_adaln,
    }
    twin: nn.Module = type(block)(32, 16, 2, 2, 16, 8, 32, 16, **form, operations=nn)
    return twin


def _example(twin: Any, draw: Draw) -> dict[str, Any]:
    def frames(channels: int) -> Any:
        return home.CompressedTimestep(draw(2, 3, channels).repeat_interleave(4, 1), 4)

    rows = len(twin.scale_shift_table)
    given: dict[str, Any] = {"x": (draw(2, 12, 32), draw(2, 5, 16))}
    for side, tokens, channels in (("v", 12, 32), ("a", 5, 16)):
        timestep = frames if side == "v" else partial(draw, 2, 1)
        given |= {
            f"{side}_context": draw(2, 7, channels),
            f"{side}_timestep": timestep(rows * channels),
            f"{side}_pe": (draw.rotations(2, tokens, 2, channels // 4), True),
            f"{side}_cross_pe": (draw.rotations(2, tokens, 2, 4), True),
            f"{side}_cross_scale_shift_timestep": timestep(4 * channels),
            f"{side}_cross_gate_timestep": timestep(channels),
            f"{side}_prompt_timestep": draw(2, 1, 2 * channels),
        }
    return given


# In ComfyUI 0.30 audio attends to the video as it was before that attended to the audio.
_RUNS = tuple(partial(_run, audio_sees_new_video=sees) for sees in (True, False))
READER = Reader("LTX-2", _RUNS, _twin, _example)
