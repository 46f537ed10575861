"""Knows the layers of ComfyUI-GGUF, which is never imported.

Each of its classes extends one of ComfyUI's, and runs that one's code unless its weight or its bias
is quantized. Its tensors are a subclass that holds the file's bytes, and that has the matrix's own
sizes as its ``shape``. The LoRAs of a quantized weight are a list on it, merged on every call.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....kernels_native.dequantize import PLAIN, PackedWeight
from ...guards import is_stock_class, is_stock_function

#: What a layer's call runs, beside ComfyUI's methods.
METHODS = ("is_ggml_quantized", "forward_ggml_cast_weights", "cast_bias_weight", "get_weight")
_AS_TORCH_HAS_THEM = (None, "F32", "F16")
_off_the_file: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def base_class(kind: type) -> type | None:
    """The class of ComfyUI's that one of ComfyUI-GGUF's extends. None for any other class."""
    if not kind.__qualname__.startswith("GGMLOps."):
        return None
    names = [each.__name__ for each in kind.__bases__]
    is_plain = names == ["GGMLLayer", kind.__name__] and is_stock_class(kind.__bases__[1])
    own = (name for each in kind.__mro__[:2] for name in vars(each))
    is_known = "forward" not in own and all(hasattr(kind, name) for name in METHODS)
    return kind.__bases__[1] if is_plain and is_known else None


def is_known_function(kind: type, function: Any) -> bool:
    """Whether a function is stock, or comes from the same copy of ComfyUI-GGUF as the class."""
    if is_stock_function(function):
        return True
    # Older versions of torch wrap one of its methods, to keep it from being compiled.
    inner = unwrap(function) if getattr(function, "_torchdynamo_disable", False) else function
    home = getattr(inner, "__globals__", {}).get("__name__", "")
    return home.rpartition(".")[0] == kind.__module__.rpartition(".")[0] != ""


def _type_of(tensor: Any) -> str | None:
    kind = getattr(tensor, "tensor_type", None)
    return None if kind is None else getattr(kind, "name", str(kind))


def is_quantized(module: Any) -> bool:
    """Whether this is a layer of ComfyUI-GGUF's that runs that pack's own code."""
    if base_class(type(module)) is None:
        return False
    return any(_type_of(x) not in _AS_TORCH_HAS_THEM for x in module._parameters.values())


def format_of(module: Any) -> str:
    return _type_of(module.weight) or "F32"


def is_its_tensor(value: object) -> bool:
    """Whether a value has the pack's class of tensors, which torch passes on to results."""
    return type(value).__name__ == "GGMLTensor" and type(value).__base__ is Tensor


def plain(value: Any) -> Any:
    """A tensor's memory, without the pack's class."""
    return value.as_subclass(Tensor) if is_its_tensor(value) else value


def plain_within(value: Any, done: dict[int, Tensor]) -> Any:
    """The same for the tensors in nested tuples. ``done`` keeps two names of one tensor so."""
    if type(value) is tuple:
        return tuple([plain_within(each, done) for each in value])
    return done.setdefault(id(value), plain(value)) if is_its_tensor(value) else value


def packed(module: Any, weight: Tensor) -> PackedWeight:
    """The layer's weight, or a copy of its bytes."""
    name, data = format_of(module), weight.as_subclass(Tensor)
    # Its converter may store a matrix in rows of 256, whatever the layer's sizes.
    if data.is_contiguous() and data.numel() % module.out_features == 0:
        data = data.view(module.out_features, -1)
    if name == "BF16" and data.shape[-1] * data.itemsize % 2 == 0:
        return PackedWeight(PLAIN, data.view(torch.bfloat16))
    return PackedWeight(name, data)


def ignores_functions(module: Any) -> bool:
    """The pack never applies ComfyUI's weight functions to a quantized layer, but a variant may."""
    methods = (unwrap(getattr(type(module), name)) for name in METHODS)
    return not any("weight_function" in method.__code__.co_names for method in methods)


def obstacle(module: Any) -> str | None:
    """What keeps a quantized linear layer from Halo's GEMMs."""
    if _type_of(module.bias) not in _AS_TORCH_HAS_THEM:
        return f"the layer's bias is in {_type_of(module.bias)}"
    size = module.out_features, module.in_features
    if module.weight.shape != size:
        return f"a layer of {size[0]}x{size[1]} has a weight of {tuple(module.weight.shape)}"
    if (module.weight_function or module.bias_function) and not ignores_functions(module):
        return "this version of ComfyUI-GGUF applies weight functions to it"
    return packed(module, module.weight).fault(*size)


def patches_of(module: Any) -> list[tuple[list[Any], str]]:
    """Each entry is some of a ModelPatcher's patches, and the weight's key."""
    entries = getattr(module.weight, "patches", ()) if is_quantized(module) else ()
    # Older versions have a function first.
    return [entry[-2:] for entry in entries]


def in_bf16(module: Any, x: Tensor) -> Tensor | None:
    """Gives a BF16 layer's result with the pack's bits, or None if it has a LoRA or a fault. The
    pack would widen the weight on every call, through two copies of twice its size."""
    if format_of(module) != "BF16" or patches_of(module) or obstacle(module):
        return None
    weight = packed(module, module.weight).data.to(x.device, non_blocking=True).to(x.dtype)
    bias = None if module.bias is None else plain(module.bias).to(x.device, x.dtype)
    return functional.linear(plain(x), weight, bias)


@contextmanager
def leaving_the_file(patcher: Any) -> Iterator[None]:
    """Surrounds a load, after which no weight lies in the mapped file. The pack would see to that
    by sending every offloaded weight to the card and back, again for each new clone."""
    if getattr(patcher, "mmap_released", True) or patcher.load_device == patcher.offload_device:
        yield
        return
    patcher.mmap_released = True
    try:
        yield
        if patcher.model not in _off_the_file:
            for weight in filter(is_its_tensor, patcher.model.parameters()):
                if weight.is_cpu:
                    weight.data = plain(weight).detach().clone()
            _off_the_file.add(patcher.model)
    finally:
        patcher.mmap_released = patcher.model in _off_the_file


def drop_patches(module: Any) -> None:
    if patches_of(module):
        module.weight.patches = []


@contextmanager
def without_patches(module: Any) -> Iterator[None]:
    if not patches_of(module):
        yield
        return
    weight = module.weight
    kept, weight.patches = weight.patches, []
    try:
        yield
    finally:
        weight.patches = kept
