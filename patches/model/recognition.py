"""Recognises feed-forward blocks by what they hold and what they compute, not by their class.

ComfyUI writes the same block in many ways, and rewrites them. So a module that holds two linear
layers and no other weights is run once, as a miniature on the CPU, and compared with the formula.
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDTH, _HIDDEN = 4, 8


class FeedForward(NamedTuple):
    up: str  #: the layers' names within the block
    activation: str
    down: str


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


#: By the first layer's outputs for each input of the second.
_ACTIVATIONS: dict[float, tuple[str, Any]] = {
    1: ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
    2: ("swiglu", _swiglu),
}


def is_linear(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("in_features", "out_features", "weight"))


def is_hooked_inside(block: nn.Module) -> bool:
    """Traceable, for hooks that come and go around a compiled model's calls. Skips the layers."""
    for part in block.children():
        if not is_linear(part) and (
            part._forward_hooks or part._forward_pre_hooks or is_hooked_inside(part)
        ):
            return True
    return False


class _SmallLinear(nn.Module):
    # Makes later ComfyUI's linear_input_act call this, and not look for a real layer's attributes.
    comfy_force_forward = True

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = _random(generator, outputs, inputs)
        self.bias = _random(generator, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def _random(generator: torch.Generator, *size: int) -> Tensor:
    return torch.randn(size, generator=generator, dtype=torch.float64, device="cpu")


def _miniature(module: Any, stand_ins: dict[nn.Module, nn.Module]) -> Any:
    """A copy with the small layers, and without the forwards and hooks that others have set."""
    if module is None or module in stand_ins:
        return stand_ins.get(module)
    small = copy.copy(module)
    vars(small).pop("forward", None)
    small._forward_hooks, small._forward_pre_hooks = {}, {}
    small._modules = {name: _miniature(child, stand_ins) for name, child in module._modules.items()}
    return small


def recognise(block: nn.Module) -> FeedForward | None:
    layers: dict[str, Any] = {}
    for name, module in block.named_modules():
        if is_linear(module) and len(layers) < 2:
            layers[name] = module
        elif is_linear(module) or module._parameters or module._buffers:
            return None
    if len(layers) != 2 or "" in layers:
        return None
    (up_name, up), (down_name, down) = layers.items()
    ratio = up.out_features / max(down.in_features, 1)
    if ratio not in _ACTIVATIONS:
        return None

    name, activation = _ACTIVATIONS[ratio]
    generator = torch.Generator().manual_seed(0)
    first = _SmallLinear(_WIDTH, int(ratio) * _HIDDEN, generator)
    second = _SmallLinear(_HIDDEN, _WIDTH, generator)
    # The large rows show a clamp.
    sizes = torch.tensor([[1.0], [0.1], [1e6]], device="cpu")
    x = _random(generator, 2, 3, _WIDTH) * sizes
    wanted = second(activation(first(x)))
    try:
        result = _miniature(block, {up: first, down: second}).forward(x)
        agrees = result.shape == wanted.shape and torch.allclose(result, wanted, 1e-9, 1e-9)
    except Exception:  # any forward at all may be met here; one that fails is not this block
        return None
    return FeedForward(up_name, name, down_name) if agrees else None
