"""Shares VRAM, RAM and pinned memory with ComfyUI."""

from . import ram, vram
from .pinning import COMFY_PINNING
from .vram import Room, is_out_of_memory

__all__ = [
    "COMFY_PINNING",
    "Room",
    "is_out_of_memory",
    "ram",
    "vram",
]
