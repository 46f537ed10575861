"""A diffusion model whose quantized layers run on the kernels."""

from .patch import KEY, patch_model

__all__ = [
    "KEY",
    "patch_model",
]
