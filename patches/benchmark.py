"""Stock beside Halo on seeded weights, so that a card can be measured with no model file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from comfy.ldm.seedvr.vae import VideoAutoencoderKLWrapper
from comfy.ldm.wan.vae import WanVAE

from .compare import compare
from .records import Picture
from .vae import patch_vae

#: One VAE for each kind of norm, at a size that stock decodes on a card of 8 GB.
CASES: tuple[tuple[Callable[[], torch.nn.Module], Picture], ...] = (
    (lambda: WanVAE(dim=96, z_dim=16, temperal_downsample=[0, 1, 1]), Picture(832, 480, 17, 1)),
    (VideoAutoencoderKLWrapper, Picture(640, 368, 9, 1)),
)


def run(size: Picture | None = None) -> Iterator[dict[str, Any]]:
    """For each VAE, its family and the report of Halo Compare VAE. ``size`` replaces its own."""
    for build, usual in CASES:
        with torch.inference_mode():
            report = _compared(_seeded(build), size or usual)
            management.unload_all_models()
        management.soft_empty_cache()
        yield report


def _seeded(build: Callable[[], torch.nn.Module]) -> Any:
    with torch.device("meta"):
        shapes = build().state_dict()
    generator, state = torch.Generator().manual_seed(0), {}
    for name, like in shapes.items():
        values, inputs = torch.randn(like.shape, generator=generator), like.shape[1:].numel()
        # Every layer keeps its input's scale, so the picture is neither flat nor clamped.
        is_gain = inputs == 1 and not name.endswith("bias")
        state[name] = (values * inputs**-0.5 if inputs > 1 else is_gain + values / 20).half()
    return comfy.sd.VAE(sd=state)


def _compared(stock: Any, size: Picture) -> dict[str, Any]:
    scale = stock.spacial_compression_decode()
    shape = stock.downscale_ratio[0](size.frames), size.height // scale, size.width // scale
    if not all(shape):
        raise ValueError(f"the size is too small; give a width and height from {scale}")
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(1, stock.latent_channels, *shape, generator=generator)
    vae = patch_vae(stock)
    comparison, _ = compare(vae, latent, max_frames=0, max_size=0, every_precision=True)
    return {"family": vae.halo.family_name} | comparison.as_dict()
