"""A small SeedVR2 model, and on the CPU a narrow VAE. ComfyUI builds both only at full size."""

from unittest import mock

import comfy.model_detection
import comfy.sd
import torch
from comfy.cli_args import args
from comfy.ldm.seedvr import vae
from comfy.ldm.seedvr.model import NaDiT
from comfy_api.latest import ComfyExtension, io

CONFIG = {"image_model": "seedvr2", "vid_dim": 128, "heads": 1, "num_layers": 2, "mm_layers": 1}
CONFIG |= {"norm_eps": 1e-5, "mlp_type": "swiglu", "vid_out_norm": True}

if args.cpu:
    vae.BYTEDANCE_BLOCK_OUT_CHANNELS = (32, 64, 128, 128)


class SmallSeedVR2Loader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("SmallSeedVR2Loader", outputs=[io.Model.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        generator = torch.Generator().manual_seed(0)
        state = NaDiT(**CONFIG, operations=torch.nn).state_dict()
        for name, value in state.items():
            if not name.endswith("freqs"):
                state[name] = torch.randn(value.shape, generator=generator) / value.shape[-1] ** 0.5
        with mock.patch.object(comfy.model_detection, "detect_unet_config", return_value=CONFIG):
            return io.NodeOutput(comfy.sd.load_diffusion_model_state_dict(state))


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [SmallSeedVR2Loader]


def comfy_entrypoint() -> Extension:
    return Extension()
