"""Halo's seam with ComfyUI."""

from .model import patch_model
from .vae import patch_vae

__all__ = ["patch_model", "patch_vae"]
