"""Inputs to feed a VAE, and the measure of what comes out."""

import math
from typing import Any

import torch


def worst_frame_psnr(actual: torch.Tensor, expected: torch.Tensor, *, peak: float = 1.0) -> float:
    """The lowest PSNR in dB of frames [..., H, W, C]; minus infinity if one is not finite."""
    if actual.shape != expected.shape:
        raise ValueError(f"shapes differ: {tuple(actual.shape)} and {tuple(expected.shape)}")
    worst = 0.0
    for ours, theirs in zip(_frames(actual), _frames(expected), strict=True):
        error = (ours.float() - theirs.to(ours.device).float()).square().mean().item()
        if not math.isfinite(error):
            return -math.inf
        worst = max(worst, error)
    return 10 * math.log10(peak**2 / worst) if worst else math.inf


def result_psnr(operation: str, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """`worst_frame_psnr` of a "decode" or an "encode". A latent's peak is `expected`'s range."""
    if operation == "decode":
        return worst_frame_psnr(actual, expected)
    peak = (expected.max() - expected.min()).item()
    return worst_frame_psnr(actual.movedim(1, -1), expected.movedim(1, -1), peak=peak)


def _frames(clip: torch.Tensor) -> list[torch.Tensor]:
    return [clip] if clip.ndim == 3 else [frame for part in clip for frame in _frames(part)]


def seeded_latent(
    frames: int, height: int, width: int, *, batch: int = 1, channels: int = 16, seed: int = 0
) -> torch.Tensor:
    """Unit Gaussian noise [batch, channels, frames, height, width]; sizes are the latent's own."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(batch, channels, frames, height, width, generator=generator)


def latent_for(vae: Any, frames: int, height: int, width: int, *, batch: int = 1) -> torch.Tensor:
    """A `seeded_latent` in the form that `vae` takes; an image VAE's has no time axis."""
    latent = seeded_latent(frames, height, width, batch=batch, channels=vae.latent_channels)
    return latent if vae.latent_dim == 3 else latent[:, :, 0]


def synthetic_clip(frames: int, height: int, width: int, *, seed: int = 0) -> torch.Tensor:
    """Float32 [frames, height, width, 3] in 0..1: drifting colour, fine texture, a moving disc."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.linspace(0, 1, height).view(-1, 1, 1)
    x = torch.linspace(0, width / height, width).view(1, -1, 1)

    # Plane waves from one to about sixty cycles a frame, weaker as they get finer.
    cycles = torch.logspace(0, 1.8, 8)
    angle = torch.rand(8, generator=generator) * 2 * math.pi
    drift = torch.rand(8, generator=generator) * 0.4 + 0.1
    colour = torch.randn(8, 3, generator=generator) * 0.12 / cycles.view(-1, 1) ** 0.4
    phase = 2 * math.pi * cycles * (x * angle.cos() + y * angle.sin())
    sines, cosines = phase.sin(), phase.cos()

    clip = torch.empty(frames, height, width, 3)
    for index in range(frames):
        shift = (drift * index).view(-1, 1)
        picture = 0.5 + sines @ (colour * shift.cos()) + cosines @ (colour * shift.sin())
        centre_x = (0.5 + 0.3 * math.sin(0.09 * index)) * width / height
        centre_y = 0.5 + 0.25 * math.cos(0.13 * index)
        radius = ((x - centre_x) ** 2 + (y - centre_y) ** 2).sqrt()
        cover = ((0.16 - radius) * height).clamp(0, 1)
        rings = torch.tensor([0.85, 0.6, 0.2]) + 0.12 * (900 * radius**2).cos()
        clip[index] = picture.lerp(rings, cover).clamp(0, 1)
    return clip
