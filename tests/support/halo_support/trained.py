"""Trained VAEs from Hugging Face, scikit-image's photographs, and pictures with flat regions."""

from typing import Any

import torch
import torch.nn.functional as F

from .host import use_comfyui

#: Stability AI's, under the MIT licence.
HUB_NAMES = {"sd": "stabilityai/sd-vae-ft-mse", "sdxl": "stabilityai/sdxl-vae"}
#: Those that ComfyUI can run them in. SDXL's overflows fp16.
DTYPES = {"sd": (torch.bfloat16, torch.float16), "sdxl": (torch.bfloat16,)}
PHOTOGRAPHS = ("astronaut", "coffee", "chelsea")


def hub_file(name: str) -> str:
    """Downloads `owner/repository`'s diffusers weights, or `owner/repository/path/of/a/file`."""
    from huggingface_hub import hf_hub_download

    owner, repository, *path = name.split("/", 2)
    file = path[0] if path else "diffusion_pytorch_model.safetensors"
    return hf_hub_download(f"{owner}/{repository}", file)


def trained_vae(name: str, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    use_comfyui()
    import comfy.sd
    import comfy.utils

    state = comfy.utils.load_torch_file(hub_file(HUB_NAMES[name]))
    return comfy.sd.VAE(sd=state, dtype=dtype, device=device)


def photograph(name: str, height: int, width: int) -> torch.Tensor:
    """One of `skimage.data`, resized, as float32 [1, height, width, 3] in 8-bit steps."""
    import skimage.data

    picture = torch.from_numpy(getattr(skimage.data, name)()).movedim(-1, 0)[None].float()
    picture = F.interpolate(picture, (height, width), mode="bicubic", antialias=True)
    return picture.round().clamp(0, 255).movedim(1, -1) / 255


def with_flat_regions(clip: torch.Tensor) -> dict[str, torch.Tensor]:
    """What padding, masks and fades make of a clip [T, H, W, 3], by name."""
    _, height, width, _ = clip.shape
    letterboxed, pillarboxed, masked = clip.clone(), clip.clone(), clip.clone()
    letterboxed[:, : height // 4] = letterboxed[:, -height // 4 :] = 0
    pillarboxed[:, :, : width // 4] = pillarboxed[:, :, -width // 4 :] = 0
    masked[:, :, width // 3 :] = 0.5
    specks = torch.rand(clip.shape, generator=torch.Generator().manual_seed(0)) < 0.05
    return {
        "black": torch.zeros_like(clip),
        "white": torch.ones_like(clip),
        "grey": torch.full_like(clip, 128 / 255),
        "nearly black": specks / 255,
        "faded": (4 * clip).round() / 255,
        "letterboxed": letterboxed,
        "pillarboxed": pillarboxed,
        "masked": masked,
    }
