"""What a transformer's plan is made for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from ...kernels_native import window
from ...kernels_native.conv import FilterShape
from ...kernels_native.dispatch import select
from ...kernels_native.tokens import TokenOps, fp16_attention_pays, select_tokens
from .programs import TiledProgram, TokenProgram, WindowedProgram
from .stages import Attention


@dataclass(frozen=True)
class TokenTarget:
    backend: TokenOps
    #: Of the stream and of every intermediate.
    dtype: torch.dtype
    #: The back end of the windowed ops, and why it is no faster one.
    windows: str = "torch"
    windows_reason: str = ""

    # A choice of a convolutional target, which does not apply.
    left_to_cudnn: ClassVar[frozenset[FilterShape]] = frozenset()

    @staticmethod
    def of(program: TokenProgram, device: torch.device, dtype: torch.dtype) -> TokenTarget:
        """The fastest ops that work on the device."""
        ops = select_tokens(device, dtype, program.quantized)
        if not isinstance(program, WindowedProgram):
            return TokenTarget(ops, dtype)
        windowed = select(device, dtype).select(window.WINDOW)
        return TokenTarget(ops, dtype, windowed.kernels.tier, windowed.reason)

    @property
    def fp16_accumulate(self) -> bool:
        return self.backend.fp16_accumulate

    def with_fp16_accumulate(self, is_on: bool) -> TokenTarget:
        return replace(self, backend=replace(self.backend, fp16_accumulate=is_on))

    def fp16_accumulate_pays(self, program: TiledProgram, *, room: int) -> bool | None:
        """None if the timing needs more than ``room`` bytes of VRAM."""
        stage = next(stage for stage in program.stages if isinstance(stage, Attention))
        return fp16_attention_pays(self.backend, stage.out.inputs // stage.heads, room=room)

    def missing_kernels(self, program: TokenProgram) -> str | None:
        """Why some of the program would run on the ops' torch twins, which are slow."""
        if not self.backend.is_native:
            return self.backend.reason
        for extent in {s.window for s in program.all_stages if isinstance(s, Attention)}:
            if extent and not window.attends(self.windows, self.dtype, extent):
                why = self.windows_reason if self.windows == "torch" else ""
                return why or f"there is no kernel for attention in a window of {extent}"
        return None
