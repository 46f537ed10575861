"""Halo: fast, exact video VAE decoding and encoding for ComfyUI.

This file imports nothing at module level, so that the kernels, the engine and the tests can be
used without ComfyUI.
"""

WEB_DIRECTORY = "./web"


def comfy_entrypoint() -> object:
    """Return the extension that ComfyUI registers."""
    from .nodes import HaloExtension

    return HaloExtension()
