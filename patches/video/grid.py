"""The lengths and sizes that a VAE takes, and how a latent remembers those of its clip."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .footage import Footage
from .sound import Warn

#: The entry of a LATENT. Samplers copy the entries that they do not know.
_KEY = "halo_clip"


@dataclass(frozen=True)
class Unpadded:
    """How much of a decoded clip is not padding. None means all of it."""

    frames: int | None = None
    sides: tuple[int, int] | None = None


def takes_stills(vae: Any) -> bool:
    """Whether the VAE takes a clip's frames as a batch of pictures."""
    return getattr(vae, "latent_dim", 3) == 2 or getattr(vae, "not_video", False)


def is_from(vae: Any, package: str) -> bool:
    """Whether the VAE's network is defined in this package of `comfy.ldm`."""
    network = getattr(vae, "first_stage_model", None)
    return network.__class__.__module__.startswith(f"comfy.ldm.{package}.")


def padded_length(vae: Any, frames: int) -> int:
    """The least length from `frames` on that the VAE encodes and decodes without losing any."""
    ratio = getattr(vae, "upscale_ratio", None)
    if takes_stills(vae) or not isinstance(ratio, tuple) or not callable(ratio[0]):
        return frames
    # From an even number of latent frames, CogVideoX decodes the first frame four times.
    counts = itertools.count(1, 2 if is_from(vae, "cogvideo") else 1)
    return next(length for length in map(ratio[0], counts) if length >= frames)


def cropped_for(vae: Any, footage: Footage) -> Footage:
    """The part of each frame that the VAE encodes. It has no pixels if the VAE keeps none."""
    if not hasattr(vae, "vae_encode_crop_pixels"):
        return footage
    whole = torch.empty(1, footage.height, footage.width, vae.output_channels, device="meta")
    kept = vae.vae_encode_crop_pixels(whole)
    top, left = divmod(kept.storage_offset() // vae.output_channels, footage.width)
    return footage.cropped(top, left, *kept.shape[1:3])


def latent_of(samples: Tensor, footage: Footage) -> dict[str, Any]:
    """A LATENT that carries the length and size of the footage that `samples` was encoded from."""
    clip = {"frames": footage.count, "height": footage.height, "width": footage.width}
    return {"samples": samples, _KEY: clip | {"latent_shape": list(samples.shape)}}


def unpadded(latent: dict[str, Any], samples: Tensor, vae: Any, warn: Warn) -> Unpadded:
    """What `latent_of` noted, as far as it still holds: other nodes may cut, join or resize."""
    if (clip := latent.get(_KEY)) is None:
        return Unpadded()
    then, now, frames = clip["latent_shape"], list(samples.shape), clip["frames"]
    # The clips of a joined batch may have had other lengths and sizes than the first.
    is_same_batch = then[0] == now[0]
    sides = (clip["height"], clip["width"]) if is_same_batch and then[-2:] == now[-2:] else None
    if is_same_batch and then[2:-2] == now[2:-2]:
        return Unpadded(frames, sides)
    if added := padded_length(vae, frames) - frames:
        warn(
            "The latent was cut, joined or batched after Halo Encode from Video, so the "
            f"{added} frame(s) that padded it are not removed. trim_end removes frames."
        )
    return Unpadded(None, sides)
