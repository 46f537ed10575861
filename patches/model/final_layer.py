"""Runs MiniMax H3's final layer on half of the video's tokens at a time.

Its fp32 copies of the whole stream take more memory than any fused block.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..fingerprint import Watch, walk
from ..overrides import StandIn, override

_CLASS = "comfy.ldm.minimax.model.FinalLayer"
_PARAMETERS = ["self", "x", "t_emb", "video_seg", "audio_seg"]


def is_final_layer(module: nn.Module) -> bool:
    kind = type(module)
    is_known = f"{kind.__module__}.{kind.__qualname__}" == _CLASS
    return is_known and [*inspect.signature(kind.forward).parameters] == _PARAMETERS


def _objection(module: nn.Module) -> str | None:
    return override(dict(walk(module)), "forward")


class FinalForward(StandIn):
    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module, self.watch = name, module, Watch(module, _objection)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.module).forward
        if kwargs or torch.compiler.is_compiling() or self.watch.objection():
            return forward(self.module, *args, **kwargs)
        x, t_emb, (start, stop, row), audio_seg = args
        middle, videos = (start + stop + 1) // 2, []
        for first, last in ((start, middle), (middle, stop)):
            is_by_token = isinstance(row, Tensor) and row.dim() == 1
            own = row[first - start : last - start] if is_by_token else row
            video, audio = forward(self.module, x, t_emb, (first, last, own), audio_seg)
            videos.append(video)
        return torch.cat(videos), audio

    def on(self, model: nn.Module, layers: Mapping[str, object]) -> FinalForward:
        """The same for another copy of the model."""
        return FinalForward(self.name, model.get_submodule(self.name))
