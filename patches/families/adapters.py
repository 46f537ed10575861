"""What several of ComfyUI's ``decode`` and ``encode`` do around their networks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from .reader import Network, Unrecognised


def whole_latents(rate: int) -> Callable[[Tensor], Tensor]:
    """Frames past the last ``rate * n + 1`` are dropped."""

    def preprocess(pixels: Tensor) -> Tensor:
        if pixels.dim() != 5:
            return pixels
        return pixels[:, :, : 1 + (pixels.shape[2] - 1) // rate * rate]

    return preprocess


def one_frame(image: Tensor) -> Tensor:
    """An image VAE that is given a video's latent decodes its first frame."""
    return image.unsqueeze(2) if image.dim() == 4 else image[:, :, :1]


def without_single_time(result: Tensor, given: Sequence[int]) -> Tensor:
    return result.squeeze(2)


def for_images(network: Network) -> Network:
    channels, _, height, width = network.probe
    probe = (channels, height, width)
    return replace(network, probe=probe, preprocess=one_frame, postprocess=without_single_time)


def without_stills(network: Network) -> Network:
    """Later ComfyUI takes an argument with no time axis, and runs another network on it."""

    def preprocess(x: Tensor) -> Tensor:
        if x.dim() == 4 and x.shape[1] == network.probe[0]:
            raise Unrecognised("it was given a still with no time axis")
        return network.preprocess(x)

    return replace(network, preprocess=preprocess)


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """A vector of the model's, ready to combine with ``like``, which is ``[N, C, ...]``."""
    return values.to(like.device).float().view(-1, *[1] * (like.dim() - 2))
