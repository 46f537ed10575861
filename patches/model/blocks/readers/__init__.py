"""One reader for each kind of block. ``home`` is the file of ComfyUI's that defines the block."""

from __future__ import annotations

from torch import nn

from ..spec import Reader
from . import flux, ltx, minimax, qwen_image, wan

#: By the block's own class: a subclass computes something else.
_READERS = {
    "comfy.ldm.minimax.model.DiTBlock": minimax.READER,
    "comfy.ldm.lightricks.av_model.BasicAVTransformerBlock": ltx.READER,
    "comfy.ldm.wan.model.WanAttentionBlock": wan.READER,
    "comfy.ldm.wan.model.VaceWanAttentionBlock": wan.VACE_READER,
    "comfy.ldm.qwen_image.model.QwenImageTransformerBlock": qwen_image.READER,
    "comfy.ldm.flux.layers.DoubleStreamBlock": flux.DOUBLE_READER,
    "comfy.ldm.flux.layers.SingleStreamBlock": flux.SINGLE_READER,
}


def reader_of(module: nn.Module) -> Reader | None:
    return _READERS.get(f"{type(module).__module__}.{type(module).__qualname__}")
