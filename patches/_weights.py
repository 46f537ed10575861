"""Layers' weights as ComfyUI itself would compute with them: loaded, cast and patched."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import comfy.ops
import torch
from torch import Tensor


class HostWeights:
    """Under dynamic VRAM or offloading, a weight is on the device only between cast and uncast."""

    def __init__(self, model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._model, self._device, self._dtype = model, device, dtype

    @contextmanager
    def layer(self, name: str) -> Iterator[tuple[Tensor, Tensor | None]]:
        module = self._model.get_submodule(name)
        if not hasattr(module, "comfy_cast_weights"):
            weight, bias = getattr(module, "gamma", None), getattr(module, "bias", None)
            weight = module.get_parameter("weight") if weight is None else weight
            yield self._moved(weight), None if bias is None else self._moved(bias)
            return
        weight, bias, token = comfy.ops.cast_bias_weight(
            module, dtype=self._dtype, device=self._device, bias_dtype=self._dtype, offloadable=True
        )
        try:
            # A quantized weight is a tensor subclass, whose memory is not its values.
            is_plain = type(weight) in (Tensor, torch.nn.Parameter)
            yield weight if is_plain else weight.dequantize(), bias
        finally:
            comfy.ops.uncast_bias_weight(module, weight, bias, token)

    def _moved(self, parameter: Tensor) -> Tensor:
        return parameter.to(self._device, self._dtype)
