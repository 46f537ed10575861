"""Whole diffusion models with seeded weights, through ComfyUI's own loader and sampler."""

import functools
import importlib
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .diffusion import FORMS, State, quantized_state, seeded_state


class Architecture(NamedTuple):
    #: ComfyUI's class, under `comfy.ldm`.
    model: str
    config: dict[str, Any]
    #: What makes it small enough for a CPU.
    small: dict[str, Any]
    #: The start of the names of the layers that checkpoints quantize.
    quantized: str = "blocks."


_WAN = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40}
_SMALL_WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2}
ARCHITECTURES = {
    "wan": Architecture("wan.model.WanModel", _WAN, _SMALL_WAN),
    "wan_image": Architecture(
        "wan.model.WanModel", _WAN | {"model_type": "i2v", "in_dim": 36}, _SMALL_WAN
    ),
    "wan22_image": Architecture("wan.model.WanModel", _WAN | {"in_dim": 36}, _SMALL_WAN),
    "wan_5b": Architecture(
        "wan.model.WanModel",
        {"dim": 3072, "ffn_dim": 14336, "num_heads": 24, "in_dim": 48, "out_dim": 48},
        _SMALL_WAN,
    ),
    "vace": Architecture(
        "wan.model.VaceWanModel", _WAN | {"vace_layers": 2, "vace_in_dim": 96}, _SMALL_WAN
    ),
    "h3": Architecture(
        "minimax.model.MiniMaxH3Model",
        {"token_refiner_num_layers": 0, "adaln_curve_grid": 16, "time_embed_dim": 8},
        {"hidden_size": 256, "num_attention_heads": 4, "ffn_hidden_size": 512},
    ),
    # As LTX-2.3 has it.
    "ltx": Architecture(
        "lightricks.av_model.LTXAVModel",
        {
            "apply_gated_attention": True,
            "cross_attention_adaln": True,
            "caption_proj_before_connector": True,
            "caption_projection_first_linear": False,
            "connector_num_layers": 0,
            "rope_type": "split",
        },
        {
            "num_attention_heads": 16,
            "attention_head_dim": 32,
            "cross_attention_dim": 512,
            "audio_num_attention_heads": 16,
            "audio_attention_head_dim": 16,
            "audio_cross_attention_dim": 256,
        },
        "transformer_blocks.",
    ),
    # The loader knows only its real width.
    "qwen_image": Architecture(
        "qwen_image.model.QwenImageTransformer2DModel", {}, {}, "transformer_blocks."
    ),
}


def seeded_checkpoint(
    name: str, form: str | None, blocks: int, *, small: bool = False, device: str = "cpu"
) -> tuple[State, dict[str, str]]:
    """Tensors and metadata. `form` is one of `FORMS`, or None for fp32."""
    architecture = ARCHITECTURES[name]
    config = architecture.config | (architecture.small if small else {}) | {"num_layers": blocks}
    module, _, kind = f"comfy.ldm.{architecture.model}".rpartition(".")
    build = getattr(importlib.import_module(module), kind)
    state = seeded_state(build(**config, operations=torch.nn, device="meta"), device)
    if form is not None:
        # H3 keeps its modulation in fp32.
        kept = {key: state.pop(key) for key in list(state) if "adaln_proj" in key}
        state = quantized_state(state, FORMS[form], architecture.quantized) | kept
        state |= {key: value.cpu() for key, value in state.items() if key.endswith("comfy_quant")}
    return state, {"config": json.dumps({"transformer": config})} if name == "ltx" else {}


def seeded_model(
    name: str, form: str | None, blocks: int, dtype: torch.dtype, *, small: bool = False
) -> Any:
    """A ModelPatcher that computes in `dtype`, and whose weights stay on ComfyUI's device."""
    import comfy.model_management
    import comfy.sd

    device = comfy.model_management.get_torch_device()
    state, metadata = seeded_checkpoint(name, form, blocks, small=small, device=device.type)
    options = {"dtype": dtype, "offload_device": device}
    with torch.device(device):
        model = comfy.sd.load_diffusion_model_state_dict(state, options, metadata)
    if model.model.get_dtype_inference() != dtype:
        model.model.manual_cast_dtype = dtype
    return model


@functools.lru_cache(maxsize=2)
@torch.inference_mode(False)
def _embedding(tokens: int, width: int) -> Tensor:
    """Kept, as a text encoder's result is: drawing it is no part of a sampler's time."""
    return torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(1), device="cpu")


def sample(
    model: Any,
    size: tuple[int, int, int],
    *,
    steps: int = 1,
    text: int = 16,
    batch: int = 1,
    conditions: dict[str, Any] | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Denoises seeded noise of a latent's frames, height and width. Gives how far it moved."""
    import comfy.nested_tensor
    import comfy.sample

    generator = torch.Generator().manual_seed(0)
    network, channels = model.model.diffusion_model, model.model.latent_format.latent_channels
    shapes, width = [(batch, channels, *size)], 4096
    match type(model.model).__name__:
        case "MiniMaxH3":
            shapes, width = [(1, 24, *size), (1, 32, 2, 4 * size[0])], network.hidden_size
        case "LTXAV":
            shapes += [(batch, 8, 8 * size[0] - 2, 16)]
            width = network.cross_attention_dim + network.audio_cross_attention_dim
        case "QwenImage":
            width = 3584
    noises = [torch.randn(shape, generator=generator) for shape in shapes]
    prompt = [[_embedding(text, width), conditions or {}]]
    noise = noises[0] if len(noises) == 1 else comfy.nested_tensor.NestedTensor(noises)
    settings = {"noise_mask": mask, "disable_pbar": True, "seed": 0}
    result = comfy.sample.sample(
        model, noise, steps, 1, "euler", "simple", prompt, prompt, noise * 0, **settings
    )
    video = result.unbind()[0] if result.is_nested else result
    return video.float() - model.model.latent_format.process_out(noises[0])
