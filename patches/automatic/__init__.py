"""Automatic mode: Halo's defaults for every VAE and diffusion model in a queued prompt."""

from .handler import install, state
from .patching import patched_model, patched_vae
from .rewrite import NODE_IDS, Rewritten

__all__ = ["NODE_IDS", "Rewritten", "install", "patched_model", "patched_vae", "state"]
