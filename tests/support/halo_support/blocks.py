"""A small transformer block of each diffusion model, with seeded weights and inputs."""

from functools import partial

import comfy.ldm.wan.model as wan
import torch
from comfy.ldm.flux import layers as flux
from comfy.ldm.lightricks import av_model
from comfy.ldm.lightricks.model import GuideAttentionMask
from comfy.ldm.minimax import model as minimax
from comfy.ldm.qwen_image import model as qwen
from torch.utils._pytree import tree_leaves

from comfy_halo.patches.model.blocks.spec import Draw

from .diffusion import applied, patcher_of, seeded_block

WIDTH, TOKENS = 256, 150


def wan_block(ops, kind="t2v_cross_attn"):
    settings = {"operations": ops}
    return wan.WanAttentionBlock(kind, WIDTH, 512, 2, (-1, -1), True, True, 1e-6, settings)


def wan_inputs(draw, turns):
    # Four timesteps, of which the last has fewer tokens.
    given = {"x": draw(2, TOKENS, WIDTH), "e": draw(2, 4, 6, WIDTH) / 2, "context_img_len": 9}
    return given | {"context": draw(2, 20, WIDTH), "freqs": turns(1, TOKENS, 1, 64)}


def h3_inputs(draw, turns):
    segments = [(0, 10, 1), (10, 33, 2), (33, TOKENS, 3)]
    if hasattr(minimax, "_mod_row"):  # from 0.33, a mask gives each token a row
        segments[2] = (33, TOKENS, torch.arange(TOKENS - 33, device=draw(1).device) % 2 * 3)
    given = {"x": draw(TOKENS, WIDTH), "t_emb": draw(2, 256), "mod_segments": segments}
    return given | {"rope_freqs": turns(1, TOKENS, 1, 48).to(given["x"])}


def ltx_inputs(draw, turns, is_split=True, has_guides=False):
    given = {"x": (draw(1, TOKENS, WIDTH), draw(1, 30, WIDTH))}
    for side, tokens, times in (("v", TOKENS, 3), ("a", 30, 1)):

        def timestep(rows, tokens=tokens, times=times):
            values = draw(1, times, rows * WIDTH) / 2
            return av_model.CompressedTimestep(values, tokens // 3, True) if times > 1 else values

        given |= {
            f"{side}_context": draw(1, 20, WIDTH),
            f"{side}_timestep": timestep(6),
            f"{side}_pe": (turns(1, tokens, 2, 64), is_split),
            f"{side}_cross_pe": (turns(1, tokens, 2, 64), is_split),
            f"{side}_cross_scale_shift_timestep": timestep(4),
            f"{side}_cross_gate_timestep": timestep(1),
        }
    if has_guides:
        given["self_attention_mask"] = GuideAttentionMask(TOKENS, 100, 30, draw(30).sigmoid())
        given["attention_mask"] = draw(1, 1, 1, 20)
    return given


def qwen_inputs(draw, turns, cut=None):
    return {
        "hidden_states": draw(1, TOKENS, WIDTH),
        "encoder_hidden_states": draw(1, 20, WIDTH),
        "encoder_hidden_states_mask": None if cut is None else draw(1, 20),
        "temb": draw(1 if cut is None else 2, WIDTH),
        "image_rotary_emb": turns(1, 1, TOKENS + 20, 64),
        "timestep_zero_index": cut,
    }


def double_inputs(draw, turns):
    given = {"img": draw(2, TOKENS, WIDTH), "txt": draw(2, 20, WIDTH), "vec": draw(2, WIDTH)}
    return given | {"pe": turns(2, 1, TOKENS + 20, 64)}


def single_inputs(draw, turns):
    return {"x": draw(1, TOKENS, WIDTH), "vec": draw(1, WIDTH), "pe": turns(1, 1, TOKENS, 64)}


def made(kind, *sizes, **form):
    return lambda ops: kind(*sizes, **form, operations=ops)


LTX = made(av_model.BasicAVTransformerBlock, WIDTH, WIDTH, 2, 2, 128, 128, WIDTH, WIDTH)
QWEN = made(qwen.QwenImageTransformerBlock, WIDTH, 2, 128)
BLOCKS = {
    "wan": (wan_block, wan_inputs),
    "wan-image": (partial(wan_block, kind="i2v_cross_attn"), wan_inputs),
    "h3": (made(minimax.DiTBlock, WIDTH, 4, 128, 512, 256, 1e-5, 1e-5), h3_inputs),
    "ltx": (LTX, ltx_inputs),
    "ltx-guides": (LTX, partial(ltx_inputs, is_split=False, has_guides=True)),
    "qwen-image": (QWEN, qwen_inputs),
    "qwen-image-edit": (QWEN, partial(qwen_inputs, cut=90)),
    "flux-double": (made(flux.DoubleStreamBlock, WIDTH, 2, 2.0), double_inputs),
    "flux-single": (made(flux.SingleStreamBlock, WIDTH, 2, 2.0), single_inputs),
    "flux2-double": (made(flux.DoubleStreamBlock, WIDTH, 2, 2.0, mlp_silu_act=True), double_inputs),
    "flux2-single": (made(flux.SingleStreamBlock, WIDTH, 2, 2.0, mlp_silu_act=True), single_inputs),
}


class Case:
    """A block, on a GPU in bf16 and otherwise in fp32."""

    def __init__(self, name, form, device, dtype=None):
        build, self._inputs = BLOCKS[name]
        self.device = device
        self.dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
        self.block = seeded_block(build, form, self.dtype, device.type)
        self.patcher = patcher_of(self.block)

    def inputs(self):
        draw = Draw()
        return self._inputs(
            lambda *size: draw(*size).to(self.device, self.dtype),
            lambda *size: draw.rotations(*size).to(self.device),
        )

    def run(self, patcher=None, **more):
        patcher = patcher or self.patcher
        with applied(patcher):
            patcher.pre_run()
            options = patcher.model_options["transformer_options"]
            result = self.block(**self.inputs() | more, transformer_options=options)
        return torch.cat([each.flatten() for each in tree_leaves(result)]).float()


def error(result, exact):
    return float((result - exact).norm() / exact.norm())


def summary(patcher):
    return patcher.get_attachment("halo").summary
