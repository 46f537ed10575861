"""Halo's seam with ComfyUI."""

from ._vae import patch_vae

__all__ = ["patch_vae"]
