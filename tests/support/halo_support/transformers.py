"""Stock VAEs whose decoders are transformers, with seeded weights: MiniMax H3 and LTX 2.5."""

import copy
import importlib.util
import inspect
import json
import re
import zlib
from typing import Any
from unittest import mock

import torch

from . import architectures
from .diffusion import FORMS, quantized_layer
from .host import use_comfyui

State = dict[str, torch.Tensor]

LTX25_MODULE = "comfy.ldm.lightricks.vae.na_diffusion_decoder"
#: Every kind of step between levels, and windows that a small clip is larger than.
SMALL_LTX25 = {
    "stage_channels": [256, 128, 64, 64, 64],
    "stage_depths": [1, 1, 1, 1, 2],
    "upsamples": [[[1, 2, 2], 2], [[2, 1, 1], 2], [[2, 2, 2], 1], [[2, 2, 2], 1]],
    "stage_kernels": [[3, 3, 3], [3, 3, 3], [3, 5, 5], [3, 3, 3], [5, 5, 5]],
    "stage5_kernel": [5, 5, 5],
}

_PICTURE_SCALE = 0.5  # keeps decoded pictures off the clamp
_BRANCH_SCALE = 0.3
_OUTLIER_SCALE, _LARGE_GAIN, _SHARP_SCORES = 12.0, 4.0, 1.5


def has_ltx25() -> bool:
    use_comfyui()
    return importlib.util.find_spec(LTX25_MODULE) is not None


def has_int8_h3() -> bool:
    use_comfyui()
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE

    return "operations" in inspect.signature(MiniMaxH3VideoVAE).parameters


def seeded_transformer(
    model: torch.nn.Module, dtype: torch.dtype, harsh: bool = False, drawn_on: str = "cpu"
) -> State:
    """Values for a model, which may be on the meta device. `harsh` adds outlier channels to the
    stream and to the hidden values, large norm gains, and sharper attention."""
    state = {}
    for name, like in model.state_dict().items():
        generator = torch.Generator(drawn_on).manual_seed(zlib.crc32(name.encode()))
        value = torch.randn(like.shape, generator=generator, device=drawn_on)
        if name.endswith(("bias", "mean", "mean-of-means", "table")):
            value *= 0.1
        elif like.dim() == 1:
            value = 1 + 0.1 * value
        elif not name.endswith("register_tokens"):
            value *= like.shape[1:].numel() ** -0.5
        if re.search(r"\.(proj|conv)_out\.", name):
            value *= _PICTURE_SCALE
        elif re.search(r"\.(scale[12]$|w_down\.|attn\.proj\.|shared_adaln\.)", name):
            value *= _BRANCH_SCALE
        if harsh and name.startswith("decoder."):
            _harshen(name, value, generator)
        state[name] = value.to(dtype)
    return state


def _harshen(name: str, value: torch.Tensor, generator: torch.Generator) -> None:
    channels = torch.randperm(len(value), generator=generator, device=value.device)
    channels = channels[: max(1, len(value) // 128)]
    if re.search(r"\.(to_out|w[12]|w_up|w_down|attn\.proj)\.", name):
        value[channels] *= _OUTLIER_SCALE
    elif re.search(r"\.norm[12]\.", name):
        value[channels] *= _LARGE_GAIN
    elif re.search(r"\.[qk]_norm\.", name):
        value *= _SHARP_SCORES


def h3_state(
    layers: int, heads: int, *, int8: bool = False, device: str = "cpu", harsh: bool = False
) -> State:
    """A file with a narrow encoder. `int8` is the ConvRot one, of the same weights."""
    use_comfyui()
    with architectures.minimax(32, layers, heads) as build, torch.device("meta"):
        shapes = build()
    state = seeded_transformer(shapes, torch.float16, harsh, device)
    form = FORMS["convrot" if heads % 4 == 0 else "convrot64"]
    for name, weight in list(state.items()) if int8 else ():
        if "transformer_blocks" in name and weight.dim() == 2:
            layer = quantized_layer(weight, form)
            layer["comfy_quant"] = layer["comfy_quant"].cpu()
            state |= {name.removesuffix("weight") + key: v for key, v in layer.items()}
    return state


def seeded_h3(
    layers: int = 36,
    heads: int = 32,
    *,
    int8: bool = False,
    dtype: torch.dtype = torch.float16,
    device: str = "cpu",
    harsh: bool = False,
) -> Any:
    state = h3_state(layers, heads, int8=int8, device=device, harsh=harsh)
    with torch.device(device):
        return load_h3(state, dtype=dtype, device=_device(device))


def load_h3(state: State, dtype: torch.dtype = torch.float16, **options: Any) -> Any:
    """A `comfy.sd.VAE` of an `h3_state`. A ComfyUI that cannot load int8 is given the layers."""
    use_comfyui()
    import comfy.ops
    import comfy.sd
    import comfy.utils
    from comfy.ldm.minimax import vae

    layers = sum(name.endswith(".scale1") for name in state)
    heads = state["decoder.register_tokens"].shape[-1] // 64
    ops, quantization = vae.ops, comfy.utils.detect_layer_quantization(state, "")
    if quantization and not has_int8_h3():
        ops = comfy.ops.mixed_precision_ops(quantization, dtype)
    with architectures.minimax(32, layers, heads), mock.patch.object(vae, "ops", ops):
        return comfy.sd.VAE(sd=state, dtype=dtype, **options)


def add_lora(vae: Any) -> None:
    """A seeded difference for every matrix of the decoder, which ComfyUI applies as it loads."""
    generator, patches = torch.Generator().manual_seed(0), {}
    for name, weight in vae.first_stage_model.decoder.named_parameters("decoder"):
        if weight.dim() == 2:
            change = 0.2 * weight.shape[1] ** -0.5 * torch.randn(weight.shape, generator=generator)
            patches[name] = ("diff", (change,))
    assert len(vae.patcher.add_patches(patches)) == len(patches)


def seeded_ltx25(
    decoder: dict[str, Any] | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cpu",
    harsh: bool = False,
) -> Any:
    """A `comfy.sd.VAE` with a narrow encoder. `decoder` is what its file's metadata changes."""
    use_comfyui()
    import comfy.sd

    module = importlib.import_module(LTX25_MODULE)
    config = copy.deepcopy(module.LTX_24_VAE_CONFIG)
    config["encoder"]["base_channels"] = 16
    config["decoder"] |= decoder or {}
    with torch.device("meta"):
        shapes = module.CausalDiffusionVAE(config)
    state = seeded_transformer(shapes, torch.bfloat16, harsh, device)
    metadata = {"config": json.dumps({"vae": config})}
    with torch.device(device):
        return comfy.sd.VAE(sd=state, dtype=dtype, device=_device(device), metadata=metadata)


def _device(name: str) -> torch.device:
    return torch.device("cuda", 0) if name == "cuda" else torch.device(name)
