"""Halo's seam with ComfyUI."""

from ._model import patch_model
from ._vae import patch_vae

__all__ = ["patch_model", "patch_vae"]
