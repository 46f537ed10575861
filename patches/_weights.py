"""Layers' weights as ComfyUI itself would compute with them: loaded, cast and patched."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from .families.reader import Derivation, Layer


class HostWeights:
    """Under dynamic VRAM or offloading, a weight is on the device only between cast and uncast."""

    def __init__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        derived: Mapping[str, Derivation] | None = None,
    ) -> None:
        self._model, self.device, self._dtype = model, device, dtype
        self._derivations = derived or {}
        self._derived: dict[str, Layer] = {}

    def plain(self, name: str) -> Tensor:
        return self._model.get_parameter(name).to(self.device, torch.float32)

    @contextmanager
    def layer(self, name: str) -> Iterator[Layer]:
        if name in self._derivations:
            if name not in self._derived:
                self._derived[name] = self._derivations[name](self)
            yield self._derived[name]
            return
        # get_submodule takes as long as the cast, which a single image's time shows.
        module: Any = self._model
        for part in name.split("."):
            module = module._modules[part]
        if not hasattr(module, "comfy_cast_weights"):
            weight, bias = getattr(module, "gamma", None), getattr(module, "bias", None)
            weight = module.get_parameter("weight") if weight is None else weight
            yield self._moved(weight), None if bias is None else self._moved(bias)
            return
        weight, bias, token = comfy.ops.cast_bias_weight(
            module, dtype=self._dtype, device=self.device, bias_dtype=self._dtype, offloadable=True
        )
        try:
            # A quantized weight is a tensor subclass, whose memory is not its values.
            is_plain = type(weight) in (Tensor, torch.nn.Parameter)
            values = weight if is_plain else weight.dequantize(), bias
            if not token or token[0] is None:
                yield values
                return
            # What came by an offload stream lies in a buffer that the next cast may take.
            values = values[0].clone(), None if bias is None else bias.clone()
        finally:
            comfy.ops.uncast_bias_weight(module, weight, bias, token)
        del weight, bias, token
        yield values

    def _moved(self, parameter: Tensor) -> Tensor:
        return parameter.to(self.device, self._dtype)
