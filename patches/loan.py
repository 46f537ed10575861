"""Borrows a layer's parameters from ComfyUI: on the device, cast, and with any LoRA applied."""

from __future__ import annotations

from typing import Any

import comfy.ops
from torch import nn


class Loan:
    """Under dynamic VRAM or offloading, ``weight`` and ``bias`` are valid only until it ends.

    The keywords are those of ``comfy.ops.cast_bias_weight``.
    """

    def __init__(self, module: nn.Module, **cast: Any) -> None:
        self._module: nn.Module | None = module
        self.weight, self.bias, self._token = comfy.ops.cast_bias_weight(
            module, offloadable=True, **cast
        )

    def __enter__(self) -> Loan:
        return self

    def __exit__(self, *error: object) -> None:
        self._end()

    def outlasting_the_next(self, *tensors: Any) -> tuple[Any, ...]:
        """Parts of this loan, in a form that stays valid while another is taken.

        What came by an offload stream lies in a buffer that the next loan may take. It is copied,
        and this loan ends.
        """
        if not self._token or self._token[0] is None:
            return tensors
        copies = tuple(None if tensor is None else tensor.clone() for tensor in tensors)
        self._end()
        return copies

    def _end(self) -> None:
        if self._module is not None:
            comfy.ops.uncast_bias_weight(self._module, self.weight, self.bias, self._token)
        self._module = self.weight = self.bias = self._token = None
