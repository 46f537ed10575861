"""Flux 1 and 2. A double block has two streams that attend as one. A single block has one, whose
attention and feed-forward share their layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import comfy.ldm.flux.layers as home
import comfy.ldm.flux.math as flux_math
import torch
from torch import Tensor, nn

from .....kernels_native.tokens import ActivationName
from ..attending import attend
from ..spec import (
    NO_OPTIONS,
    Declined,
    Draw,
    Projection,
    Reader,
    Seam,
    Stream,
    from_one_layer,
    joint_turns,
    modulated,
    without_patches,
)
from ..steps import Steps


def _seam(block: Any, mask: Tensor | None, options: Mapping[str, Any], *dims: Any) -> Seam:
    without_patches(options, "attn1_patch", "attn1_output_patch")
    if any(each is not None for each in dims):
        raise Declined("parts of a stream have timesteps of their own")
    heads, function = block.num_heads, flux_math.optimized_attention
    return Seam.of(function, heads, block.hidden_size // heads, options, True)._replace(mask=mask)


def _stream(x: Tensor, norm: nn.Module, tables: Any) -> Stream:
    return modulated(x, norm, tables.shift, tables.scale, tables.gate)


def _tables(steps: Steps, vec: Tensor, *modulations: Any) -> list[list[Any]]:
    """What each of ComfyUI's modules would give."""
    layers = (modulation.lin for modulation in modulations)
    results = steps.tables(vec[:, None] if vec.dim() == 2 else vec, *layers)
    parts = (result.split(vec.shape[-1], -1) for result in results)
    return [[home.ModulationOut(*own[n : n + 3]) for n in range(0, len(own), 3)] for own in parts]


def _activation(module: nn.Module) -> ActivationName:
    return "gelu_tanh" if isinstance(module, nn.GELU) else "swiglu"


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num_(0, 65504, -65504) if x.dtype == torch.float16 else x


def _run_double(
    steps: Steps,
    block: Any,
    img: Tensor,
    txt: Tensor,
    vec: Any,
    pe: Tensor | None,
    attn_mask: Tensor | None = None,
    modulation_dims_img: Any = None,
    modulation_dims_txt: Any = None,
    transformer_options: Mapping[str, Any] = NO_OPTIONS,
) -> tuple[Tensor, Tensor]:
    seam = _seam(block, attn_mask, transformer_options, modulation_dims_img, modulation_dims_txt)
    steps.require(img, txt)
    turns = joint_turns(pe, txt, img)
    if block.modulation:
        vec = _tables(steps, vec, block.img_mod, block.txt_mod)
    img_tables, txt_tables = vec
    firsts = (
        _stream(txt, block.txt_norm1, txt_tables[0]),
        _stream(img, block.img_norm1, img_tables[0]),
    )
    sides = [
        from_one_layer(x, own.qkv, (own.norm.query_norm, own.norm.key_norm), rope, own.proj, seam)
        for x, own, rope in zip(firsts, (block.txt_attn, block.img_attn), turns, strict=True)
    ]
    attend(steps, [side[0] for side in sides], [side[1] for side in sides], seam)
    for stream, net in (
        (_stream(img, block.img_norm2, img_tables[1]), block.img_mlp),
        (_stream(txt, block.txt_norm2, txt_tables[1]), block.txt_mlp),
    ):
        steps.feed_forward(stream, net[0], _activation(net[1]), net[2])
    return img, _finite(txt)


def _run_single(
    steps: Steps,
    block: Any,
    x: Tensor,
    vec: Any,
    pe: Tensor | None,
    attn_mask: Tensor | None = None,
    modulation_dims: Any = None,
    transformer_options: Mapping[str, Any] = NO_OPTIONS,
) -> Tensor:
    seam = _seam(block, attn_mask, transformer_options, modulation_dims)
    steps.require(x)
    (rope,) = joint_turns(pe, x)
    tables = _tables(steps, vec, block.modulation)[0][0] if block.modulation else vec
    stream = _stream(x, block.pre_norm, tables)
    norms = block.norm.query_norm, block.norm.key_norm
    queries, keys = from_one_layer(stream, block.linear1, norms, rope, block.linear2, seam)
    beside = Projection(block.linear1, first=3 * block.hidden_size), _activation(block.mlp_act)
    attend(steps, [queries._replace(beside=beside)], [keys], seam)
    return _finite(x)


def _twin(block: Any) -> nn.Module:
    activation = block.mlp_act if hasattr(block, "mlp_act") else [*block.img_mlp.children()][1]
    form = {
        "modulation": bool(block.modulation),
        "mlp_silu_act": isinstance(activation, home.SiLUActivation),
    }
    twin: nn.Module = type(block)(32, 2, 2.0, **form, operations=nn)
    return twin


def _example(twin: Any, draw: Draw) -> dict[str, Any]:
    def tables() -> Any:
        return home.ModulationOut(*draw(3, 2, 1, 32))

    given: dict[str, Any] = {"pe": draw.rotations(1, 1, 13, 8)}
    if hasattr(twin, "mlp_act"):
        given |= {"x": draw(2, 13, 32), "vec": tables()}
    else:
        vec = (tables(), tables()), (tables(), tables())
        given |= {"img": draw(2, 9, 32), "txt": draw(2, 4, 32), "vec": vec}
    return given | ({"vec": draw(2, 32)} if twin.modulation else {})


DOUBLE_READER = Reader("Flux double", (_run_double,), _twin, _example, is_video=False)
SINGLE_READER = Reader("Flux single", (_run_single,), _twin, _example, is_video=False)
