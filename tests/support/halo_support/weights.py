"""Stock ComfyUI VAEs filled with seeded weights. A new family is one row of `FAMILIES`."""

import contextlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from . import architectures
from .host import use_comfyui

_PICTURE_SCALE = 0.5  # keeps decoded pictures off the clamp
_OUTLIER_SCALE = 12.0
_LARGE_GAIN = 8.0
_STREAM_SCALE = 2.0**17  # fp16 ends below 2**16


@dataclass(frozen=True)
class Family:
    """How to build one architecture. The strings are patterns that parameter names start with."""

    #: Given a width, a context inside which ComfyUI builds that width; it yields a constructor.
    architecture: Callable[[int], contextlib.AbstractContextManager[Callable[[], torch.nn.Module]]]
    dim: int  #: the released model's narrowest width
    dtype: torch.dtype  #: what ComfyUI runs it in on a GPU
    picture_layer: str  #: the decoder's last convolution
    block_norms: str  #: the norms of residual blocks
    block_convs: str  #: the convolutions of residual blocks
    stream_writers: str | None = None  #: layers that add to the residual stream (bf16 families)
    stream_carriers: str | None = None  #: layers that map the stream to itself


FAMILIES = {
    "wan21": Family(
        architectures.wan21,
        dim=96,
        dtype=torch.bfloat16,
        picture_layer=r"decoder\.head\.2\.",
        block_norms=r".*\.residual\.[03]\.",
        block_convs=r".*\.residual\.[26]\.",
        stream_writers=r"(en|de)coder\.conv1\.|.*\.(residual\.6|proj)\.",
        stream_carriers=r".*\.(shortcut|resample\.1|time_conv)\.",
    ),
    "seedvr2": Family(
        architectures.seedvr2,
        dim=128,
        dtype=torch.float16,
        picture_layer=r"decoder\.conv_out\.",
        block_norms=r".*\.resnets\.\d+\.norm[12]\.",
        block_convs=r".*\.resnets\.\d+\.conv[12]\.",
    ),
}

_FROM_KL = {
    "picture_layer": r"decoder\.conv_out\.",
    "block_norms": r".*\.norm[12]\.(weight|gamma|norm_layer)",
    "block_convs": r".*\.conv[12]\.",
}
_WIDE_STREAM = {
    "stream_writers": r".*\.(conv_in|conv2|proj_out)\.",
    "stream_carriers": r".*(nin_shortcut|conv_shortcut|sample(rs)?|_blocks\.\d+\.conv)\.",
}
# A block list of the kind that LTX-2's files carry: space and time are also doubled on their own.
_LTX2_DECODER = [
    ["res_x", {"num_layers": 2}],
    ["compress_space", {"multiplier": 2}],
    ["res_x", {"num_layers": 2}],
    ["compress_time", {"multiplier": 2}],
    ["res_x", {"num_layers": 2}],
    ["compress_all", {"multiplier": 1}],
    ["res_x", {"num_layers": 1}],
    ["compress_all", {"multiplier": 2, "residual": True}],
    ["res_x", {"num_layers": 1}],
]


def _like_kl(
    build: Callable[..., Any], dtype: torch.dtype = torch.bfloat16, **config: Any
) -> Family:
    stream = _WIDE_STREAM if dtype == torch.bfloat16 else {}
    return Family(partial(build, **config), 128, dtype, **_FROM_KL, **stream)


FAMILIES |= {
    "wan22": replace(FAMILIES["wan21"], architecture=architectures.wan22, dim=160),
    "ltx": _like_kl(architectures.ltx),
    "ltx090": _like_kl(architectures.ltx, version=0),
    "ltx091": _like_kl(architectures.ltx, version=1),
    "ltx2": _like_kl(
        architectures.ltx,
        decoder_blocks=_LTX2_DECODER,
        timestep_conditioning=False,
        spatial_padding_mode="zeros",
    ),
    "hunyuan15": _like_kl(architectures.hunyuan15, torch.float16),
    "sd": _like_kl(architectures.kl, z_channels=4),
    "flux": _like_kl(architectures.kl, z_channels=16, quant_convs=False),
    "flux2": _like_kl(architectures.kl, z_channels=32, batch_norm_latent=True),
    "hunyuan": _like_kl(architectures.kl, z_channels=16, conv3d=True, time_compress=4),
    "cogvideox": _like_kl(architectures.cogvideox),
    "mochi": Family(
        architectures.mochi,
        dim=128,
        dtype=torch.float16,
        picture_layer=r"decoder\.output_proj\.",
        block_norms=r".*\.stack\.[03]\.",
        block_convs=r".*\.stack\.2\.",
    ),
    "minimax": _like_kl(architectures.minimax, torch.float16),
}


def _family(name: str) -> Family:
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}; choose from {', '.join(FAMILIES)}")
    return FAMILIES[name]


def seeded_state_dict(
    family: str,
    *,
    dim: int | None = None,
    seed: int = 0,
    harsh: bool = False,
    drawn_on: str = "cpu",
) -> dict[str, torch.Tensor]:
    """Every parameter of `family` in its usual 16-bit dtype, so that fp32 holds the same values.

    `harsh` imitates what training does to weights: outlier channels, large norm gains and, in bf16
    families, a residual stream beyond the range of fp16. A GPU draws a billion weights much faster
    than the CPU, and draws different ones.
    """
    spec = _family(family)
    use_comfyui()
    with spec.architecture(dim or spec.dim) as build, torch.device("meta"):
        shapes = {name: value.shape for name, value in build().state_dict().items()}

    state = {}
    for name, shape in shapes.items():
        generator = torch.Generator(drawn_on).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        value = torch.randn(shape, generator=generator, device=drawn_on)
        if name.endswith("timestep_scale_multiplier"):
            value.fill_(1000)
        elif name.endswith("bias"):
            value *= 0.05
        elif shape[1:].numel() == 1:
            value = 1 + 0.1 * value  # a gain of exactly one would hide a norm that ignores it
        else:
            value *= shape[1:].numel() ** -0.5
        if re.match(spec.picture_layer, name):
            value *= _PICTURE_SCALE
        if harsh and value.dim():
            _harshen(spec, name, value, generator)
        state[name] = value.to(spec.dtype)
    return state


def _harshen(spec: Family, name: str, value: torch.Tensor, generator: torch.Generator) -> None:
    is_bias = name.endswith("bias")
    channels = torch.randperm(len(value), generator=generator, device=value.device)
    channels = channels[: max(1, len(value) // 48)]
    if re.match(spec.block_convs, name):
        # A large bias gives a channel a mean far from zero, which is hard on norm statistics.
        value[channels] *= 10 * _OUTLIER_SCALE if is_bias else _OUTLIER_SCALE
    elif re.match(spec.block_norms, name) and not is_bias:
        value[channels] *= _LARGE_GAIN

    # The norms divide this factor out again, so only the stream's size changes.
    writes = spec.stream_writers and re.match(spec.stream_writers, name)
    carries = spec.stream_carriers and re.match(spec.stream_carriers, name)
    if writes or (carries and is_bias):
        value *= _STREAM_SCALE


def seeded_vae(
    family: str,
    *,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    harsh: bool = False,
    drawn_on: str = "cpu",
) -> Any:
    """A stock `comfy.sd.VAE` holding `seeded_state_dict`. ComfyUI picks what is left as None."""
    state = seeded_state_dict(family, dim=dim, seed=seed, harsh=harsh, drawn_on=drawn_on)
    import comfy.sd

    spec = _family(family)
    with spec.architecture(dim or spec.dim), torch.device(drawn_on):
        return comfy.sd.VAE(sd=state, dtype=dtype, device=torch.device(device) if device else None)
