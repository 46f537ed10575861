"""Loaders of seeded models, which the whole-prompt benchmark installs in its server."""

import os
import sys
from typing import Any

import comfy.model_management
import comfy.sd
import torch
from comfy_api.latest import ComfyExtension, io

sys.path.insert(0, os.environ["HALO_SUPPORT"])

from halo_support import architectures, seeded_vae
from halo_support.samplers import seeded_model
from halo_support.transformers import seeded_transformer


class SeededText:
    """Stands in for a text encoder, which takes the same time with Halo and without."""

    def __init__(self, tokens: int, width: int) -> None:
        self._states = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(0))

    def tokenize(self, text: str, **pictures: Any) -> None:
        return None

    def encode_from_tokens_scheduled(self, tokens: None) -> list[Any]:
        return [[self._states, {}]]


class SeededModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.String.Input("name"), io.String.Input("form"), io.Int.Input("blocks")]
        return io.Schema(
            "SeededModel", inputs=inputs, outputs=[io.Model.Output(), io.Clip.Output()]
        )

    @classmethod
    def execute(cls, name: str, form: str, blocks: int) -> io.NodeOutput:
        """The blocks share their weights, which are far more than any cache holds."""
        model = seeded_model(name, form, 1, torch.bfloat16)
        network = model.model.diffusion_model
        network.blocks = torch.nn.ModuleList([*network.blocks] * blocks)
        text = SeededText(128, network.hidden_size) if name == "h3" else SeededText(512, 4096)
        return io.NodeOutput(model, text)


class SeededVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("SeededVAE", inputs=[io.String.Input("name")], outputs=[io.Vae.Output()])

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        device = comfy.model_management.get_torch_device()
        if name != "h3":
            return io.NodeOutput(seeded_vae("wan21", drawn_on=device.type))
        with architectures.minimax(128, 36, 32) as build:
            with torch.device("meta"):
                shapes = build()
            state = seeded_transformer(shapes, torch.float16, drawn_on=device.type)
            with device:
                return io.NodeOutput(comfy.sd.VAE(sd=state, dtype=torch.float16))


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [SeededModel, SeededVAE]


def comfy_entrypoint() -> Extension:
    return Extension()
