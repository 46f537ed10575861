"""Stock ComfyUI VAEs filled with seeded weights. A new family is one row of `FAMILIES`."""

import contextlib
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from .host import use_comfyui

_PICTURE_SCALE = 0.5  # keeps decoded pictures off the clamp
_OUTLIER_SCALE = 12.0
_LARGE_GAIN = 8.0
_STREAM_SCALE = 2.0**17  # fp16 ends below 2**16


@contextlib.contextmanager
def _wan21(dim: int) -> Iterator[Callable[[], torch.nn.Module]]:
    from comfy.ldm.wan.vae import WanVAE

    yield lambda: WanVAE(dim=dim, z_dim=16, temperal_downsample=[False, True, True])


@contextlib.contextmanager
def _seedvr2(dim: int) -> Iterator[Callable[[], torch.nn.Module]]:
    from comfy.ldm.seedvr import vae

    if dim % 32:
        raise ValueError(f"dim is {dim}, but SeedVR2's 32 norm groups need a multiple of 32")
    # ComfyUI takes these widths from a constant, so a narrowed file cannot go through VAELoader.
    with mock.patch.object(vae, "BYTEDANCE_BLOCK_OUT_CHANNELS", (dim, 2 * dim, 4 * dim, 4 * dim)):
        yield vae.VideoAutoencoderKLWrapper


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
        _wan21,
        dim=96,
        dtype=torch.bfloat16,
        picture_layer=r"decoder\.head\.2\.",
        block_norms=r".*\.residual\.[03]\.",
        block_convs=r".*\.residual\.[26]\.",
        stream_writers=r"(en|de)coder\.conv1\.|.*\.(residual\.6|proj)\.",
        stream_carriers=r".*\.(shortcut|resample\.1|time_conv)\.",
    ),
    "seedvr2": Family(
        _seedvr2,
        dim=128,
        dtype=torch.float16,
        picture_layer=r"decoder\.conv_out\.",
        block_norms=r".*\.resnets\.\d+\.norm[12]\.",
        block_convs=r".*\.resnets\.\d+\.conv[12]\.",
    ),
}


def _family(name: str) -> Family:
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}; choose from {', '.join(FAMILIES)}")
    return FAMILIES[name]


def seeded_state_dict(
    family: str, *, dim: int | None = None, seed: int = 0, harsh: bool = False
) -> dict[str, torch.Tensor]:
    """Every parameter of `family` in its usual 16-bit dtype, so that fp32 holds the same values.

    `harsh` imitates what training does to weights: outlier channels, large norm gains and, in bf16
    families, a residual stream beyond the range of fp16.
    """
    spec = _family(family)
    use_comfyui()
    with spec.architecture(dim or spec.dim) as build, torch.device("meta"):
        shapes = {name: value.shape for name, value in build().state_dict().items()}

    state = {}
    for name, shape in shapes.items():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        value = torch.randn(shape, generator=generator)
        if name.endswith("bias"):
            value *= 0.05
        elif shape[1:].numel() == 1:
            value = 1 + 0.1 * value  # a gain of exactly one would hide a norm that ignores it
        else:
            value *= shape[1:].numel() ** -0.5
        if re.match(spec.picture_layer, name):
            value *= _PICTURE_SCALE
        if harsh:
            _harshen(spec, name, value, generator)
        state[name] = value.to(spec.dtype)
    return state


def _harshen(spec: Family, name: str, value: torch.Tensor, generator: torch.Generator) -> None:
    is_bias = name.endswith("bias")
    channels = torch.randperm(len(value), generator=generator)[: max(1, len(value) // 48)]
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
) -> Any:
    """A stock `comfy.sd.VAE` holding `seeded_state_dict`. ComfyUI picks what is left as None."""
    state = seeded_state_dict(family, dim=dim, seed=seed, harsh=harsh)
    import comfy.sd

    spec = _family(family)
    with spec.architecture(dim or spec.dim):
        return comfy.sd.VAE(sd=state, dtype=dtype, device=torch.device(device) if device else None)
