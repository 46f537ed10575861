"""What fp16 accumulation costs a SeedVR2 decode: ours, and comfy-kitchen's in the same engine."""

import importlib.metadata
import os
from types import SimpleNamespace
from typing import Any
from unittest import mock

import comfy_kitchen
import timing
import torch
import torch.nn.functional as F
from calls import Case, psnr, vae_of

from comfy_halo.kernels_native.conv import reference as conv_reference
from comfy_halo.patches import patch_vae

CASE = Case("seedvr2", 512, 512, 17)


def _kitchen_conv3d(
    x: torch.Tensor, weight: torch.Tensor, bias: None, stride: Any, padding: tuple[int, ...]
) -> torch.Tensor:
    padded = F.pad(x, (padding[2], padding[2], padding[1], padding[1]))
    padded = padded.contiguous(memory_format=torch.channels_last_3d)
    return comfy_kitchen.fp16_conv3d(padded, weight, bias, None, stride)


def run() -> dict[str, Any]:
    latent, stock = CASE.input("decode"), vae_of(CASE.family)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = vae_of(CASE.family, torch.float32).decode(latent)

    pictures = {"stock": stock.decode(latent)}
    with timing.backend("mma"), mock.patch.dict(os.environ, HALO_FORCE_FP16_ACCUMULATE="1"):
        for precision in ("full", "fp16_accumulate"):
            pictures[precision] = patch_vae(stock, precision=precision).decode(latent)
    version = importlib.metadata.version("comfy-kitchen")
    if hasattr(comfy_kitchen, "fp16_conv3d"):
        functional = SimpleNamespace(conv3d=_kitchen_conv3d, linear=F.linear)
        with timing.backend("cudnn"), mock.patch.object(conv_reference, "F", functional):
            pictures[f"comfy-kitchen {version}"] = patch_vae(stock).decode(latent)
    figures = {name: psnr("decode", picture, exact) for name, picture in pictures.items()}
    print(figures, flush=True)
    return {"case": str(CASE), "psnr_db": figures}
