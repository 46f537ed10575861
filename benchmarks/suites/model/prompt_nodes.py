"""The stand-ins of the whole-prompt benchmark, as a pack that it installs in each of its servers.

It adds no node. It makes ComfyUI's own loaders accept the seeded files of one template.
"""

import asyncio
import contextlib
import json
import os
import sys
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import comfy.ops
import comfy.samplers
import comfy.sd
import torch
from aiohttp import web
from comfy.ldm.modules import attention
from comfy_api.latest import io
from server import PromptServer

import nodes

_SETUP = json.loads(os.environ["PROMPT_BENCHMARK"])
sys.path += _SETUP["path"]

from prompt_files import SMALL_TEXT_ENCODER, diffusion_model, vae_architecture  # noqa: E402

NODE_CLASS_MAPPINGS: dict[str, Any] = {}
_NAME, _IS_SMALL = _SETUP["template"], _SETUP["small"]
_MODEL = diffusion_model(_NAME, _IS_SMALL).with_blocks(_SETUP["blocks"])
#: The side of the square of pixels that the real encoder makes one token of.
_TOKEN_PIXELS = {"h3": 32, "qwen_image_edit": 28}
#: About what a model writes when it is asked to improve a prompt.
_GENERATED_CHARACTERS = 1000


class TextEncoder:
    """Runs Qwen3-4B, and repeats its result to the shape that the real encoder's has."""

    def __init__(self, clip: Any) -> None:
        self._clip, self.patcher = clip, clip.patcher

    def tokenize(self, text: str, images: Sequence[Any] = (), **_: Any) -> tuple[str, int]:
        return text, sum(x.shape[1] * x.shape[2] // _TOKEN_PIXELS[_NAME] ** 2 for x in images)

    def encode_from_tokens_scheduled(self, tokens: tuple[str, int]) -> list[Any]:
        text, pictured = tokens
        states = self._clip.encode(" a" * pictured + text)[0]
        states = torch.nn.functional.layer_norm(states, states.shape[-1:])
        count = _MODEL.prompt[0] if _NAME in ("wan", "ltx23") else len(states)
        width = _MODEL.config.get("text_dim", _MODEL.prompt[1])
        states = states[torch.arange(count) % len(states)][:, torch.arange(width) % states.shape[1]]
        tags = {"minimax_token_tags": (torch.arange(count) >= pictured).long()}
        return [[states[None], tags if _NAME == "h3" else {}]]

    def generate(self, tokens: tuple[str, int], **_: Any) -> str:
        return tokens[0][-_GENERATED_CHARACTERS:]

    def decode(self, generated: str) -> str:
        return generated


class AudioVAE:
    """Decodes any latent to a tone of the right length."""

    latent_channels = 8

    def __init__(self, sample_rate: int, latents_per_second: int) -> None:
        self.audio_sample_rate, self._samples = sample_rate, sample_rate // latents_per_second
        self.first_stage_model = SimpleNamespace(
            output_sample_rate=sample_rate,
            latent_frequency_bins=16,
            num_of_latents_from_frames=lambda frames, fps: round(frames / fps * latents_per_second),
        )

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        samples = latent.shape[3 if _NAME == "h3" else 2] * self._samples
        return (torch.arange(samples) / 16).sin()[None, :, None].repeat(1, 1, 2) / 8


def _load_clip(ckpt_paths: list[str], **_: Any) -> Any:
    options = {"qwen3_4b_model_config": SMALL_TEXT_ENCODER} if _IS_SMALL else {}
    with mock.patch("comfy.sd.detect_te_model", lambda state: comfy.sd.TEModel.QWEN3_4B):
        clip = _stock_load_clip(ckpt_paths[:1], None, comfy.sd.CLIPType.LUMINA2, options)
    return clip if _NAME == "z_image" else TextEncoder(clip)


def _load_vae(loader: Any, vae_name: str) -> Any:
    return (AudioVAE(32000, 40),) if "audio_vae" in vae_name else _stock_load_vae(loader, vae_name)


_stock_load_clip, comfy.sd.load_clip = comfy.sd.load_clip, _load_clip
_stock_load_vae, nodes.VAELoader.load_vae = nodes.VAELoader.load_vae, _load_vae
nodes.NODE_CLASS_MAPPINGS["LTXVAudioVAELoader"].execute = classmethod(
    lambda cls, ckpt_name: io.NodeOutput(AudioVAE(48000, 25))
)
_for_good = contextlib.ExitStack()
_for_good.enter_context(_MODEL.recognised())
_for_good.enter_context(vae_architecture(_NAME, _IS_SMALL))
_STOCK_ATTENTION = attention.optimized_attention
_STOCK_PRIORITY = [*getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", ())]


@PromptServer.instance.routes.post("/attention")
async def _choose_attention(request: web.Request) -> web.Response:
    """Puts cuDNN first among torch's back ends, or does what --use-ck-attention does."""
    (name,) = await request.json()
    if not torch.cuda.is_available():  # which both need
        return web.Response()
    first = torch.nn.attention.SDPBackend.CUDNN_ATTENTION if name == "cudnn" else None
    comfy.ops.SDPA_BACKEND_PRIORITY[:] = sorted(_STOCK_PRIORITY, key=lambda each: each != first)
    old = attention.optimized_attention
    new = attention.attention_comfy_kitchen_int8 if name == "kitchen" else _STOCK_ATTENTION
    for module in [module for key, module in sys.modules.items() if key.startswith("comfy.")]:
        for key in ("optimized_attention", "optimized_attention_masked"):
            if vars(module).get(key) is old:
                setattr(module, key, new)
    return web.Response()


_rehearsal = contextlib.ExitStack()


@PromptServer.instance.routes.post("/rehearsal")
async def _switch_rehearsal(request: web.Request) -> web.Response:
    """While it is on, every sampling has one step."""
    sample = comfy.samplers.CFGGuider.sample

    def in_one_step(*arguments: Any, **named: Any) -> Any:
        return sample(*arguments[:4], arguments[4][[0, -1]], *arguments[5:], **named)

    if await request.json():
        _rehearsal.enter_context(mock.patch("comfy.samplers.CFGGuider.sample", in_one_step))
    else:
        _rehearsal.close()
    return web.Response()


_is_idle = threading.Event()


def _next_prompt(*args: Any, **kwargs: Any) -> Any:
    _is_idle.set()
    try:
        return _stock_next_prompt(*args, **kwargs)
    finally:
        _is_idle.clear()


_queue = PromptServer.instance.prompt_queue
_stock_next_prompt, _queue.get = _queue.get, _next_prompt


@PromptServer.instance.routes.get("/idle")
async def _when_idle(request: web.Request) -> web.Response:
    """Answers once ComfyUI has collected a prompt's garbage, as it has before a user's next one."""
    await asyncio.to_thread(_is_idle.wait)
    return web.Response()
