"""Reading a LATENT socket."""

from typing import Any

import torch


def picture_latent(samples: dict[str, Any]) -> torch.Tensor:
    """The tensor that VAE Decode would decode: audio-video models nest the picture's first."""
    latent = samples["samples"]
    if latent.is_nested:
        latent = latent.unbind()[0]
    if latent.ndim not in (4, 5) or latent.numel() == 0:
        raise ValueError(
            f"samples has the shape {tuple(latent.shape)}, which holds no picture: expected "
            "[batch, channels, frames, height, width] or [batch, channels, height, width]. "
            "Connect the latent of a picture or a video, such as a sampler's, to samples."
        )
    return latent
