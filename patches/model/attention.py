"""Halo's attention, in the one slot that ComfyUI has for a model's own.

Tensors here are ``[batch, tokens, heads, width]``, unless they are ComfyUI's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import isbuiltin
from typing import Any

import comfy.ldm.modules.attention as host
import comfy.model_management
import comfy.ops
import comfy_kitchen
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels_native import settings
from ...kernels_native.attention import INT8_ATTENTION, Int8Problem, int8_scratch_bytes
from ...kernels_native.dispatch import select
from ...kernels_native.tokens import fastest_sdpa
from .failures import failure
from .race import time_ratio
from .report import AttentionLine
from .weights import is_training

MODES = ("exact", "int8", "unchanged")
SLOT = "optimized_attention_override"
BY_A_NODE = "another node has chosen the model's attention"
BY_CHECKPOINT = "the checkpoint chooses its own attention"
_BY_LAUNCH = "ComfyUI was started with another attention, or a pack has replaced it"
#: In products of a query's and a key's values. A back end's set-up outweighs its gain on less.
_SMALL = 1 << 33
#: With fewer, as a prompt has, quantizing costs what 8 bits save.
_INT8_KEYS = 2048
_TIMED_QUERIES = 8192

_Attend = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


def is_chosen_by_checkpoint(modules: Iterable[nn.Module]) -> bool:
    """Later ComfyUI keeps a layer's choice in a module, and lets the slot override it."""
    choices = (getattr(module, "comfy_attention", None) for module in modules)
    return any(getattr(choice, "function", None) is not None for choice in choices)


def _is_default(function: Any) -> bool:
    """Whether this is ComfyUI's attention on torch's own SDPA, with or without its wrapper."""
    inner = getattr(function, "__wrapped__", function)
    return (
        all(getattr(each, "__globals__", None) is vars(host) for each in (function, inner))
        and inner.__name__ == "attention_pytorch"
        and comfy.ops.scaled_dot_product_attention.__module__ == comfy.ops.__name__
        and isbuiltin(functional.scaled_dot_product_attention)
    )


def _by_head(function: Callable[..., Tensor]) -> _Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return function(*by_head, scale=scale).transpose(1, 2)

    return attend


def _exact(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    if q.numel() * k.shape[1] < _SMALL:
        return _by_head(comfy.ops.scaled_dot_product_attention)(q, k, v, scale)
    return fastest_sdpa(q, k, v, scale)


def _ours(
    kernels: Any, in_place: bool, q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> Tensor:
    batch, keys, heads, width = k.shape
    out = q if in_place else q.new_empty(q.shape)
    scratch = q.new_empty(int8_scratch_bytes(batch, keys, heads), dtype=torch.uint8)
    with torch.cuda.device(q.device):
        kernels.attend(q, k, v, out, scratch, width**-0.5 if scale is None else scale)
    return out


def _int8_kernel(q: Tensor, k: Tensor, v: Tensor) -> tuple[str, _Attend, _Attend] | None:
    """Its name, the kernel, and the same with leave to overwrite ``q``."""
    kernels = select(q.device, q.dtype).select(INT8_ATTENTION, Int8Problem.of(q, k, v, q)).kernels
    if kernels.is_native:
        return "Halo's kernel", partial(_ours, kernels, False), partial(_ours, kernels, True)
    is_on = (
        q.is_cuda
        and hasattr(comfy_kitchen, "int8_attention")
        and comfy_kitchen.registry.is_available("cuda")
        and comfy_kitchen.int8_attention_is_available(q.device)
    )
    if is_on and q.shape[3] <= 256:
        theirs = _by_head(comfy_kitchen.int8_attention)
        return "comfy-kitchen's kernel", theirs, theirs
    return None


def obstacle(mode: str, patcher: Any, modules: Iterable[nn.Module]) -> str | None:
    """Why the slot is left as it is."""
    if mode == "unchanged":
        return "attention is set to unchanged"
    if SLOT in patcher.model_options["transformer_options"]:
        return BY_A_NODE
    if is_chosen_by_checkpoint(modules):
        return BY_CHECKPOINT
    is_nvidia = patcher.load_device.type == "cuda" and comfy.model_management.is_nvidia()
    if not is_nvidia and settings.backend() != "torch":
        return "the device is not an NVIDIA GPU"
    return None if mode == "int8" or _is_default(host.optimized_attention) else _BY_LAUNCH


class Attention:
    """What goes in the slot. ComfyUI hands it the function that would have run."""

    def __init__(self, mode: str, line: AttentionLine) -> None:
        self.is_int8, self.line = mode == "int8", line

    def takes_int8(self, keys: int) -> bool:
        return self.is_int8 and keys >= _INT8_KEYS

    def __deepcopy__(self, memo: object) -> Attention:
        return self

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        is_precise: bool = False,
        is_spare: bool = False,
    ) -> Tensor:
        """If ``q`` is spare, the result may take its place."""
        if not is_precise and (result := self._in_int8(q, k, v, scale, is_spare)) is not None:
            return result
        self.line.exact_on = q.device
        return _exact(q, k, v, scale)

    def _in_int8(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, is_spare: bool = False
    ) -> Tensor | None:
        if not self.takes_int8(k.shape[1]):
            return None
        if (found := _int8_kernel(q, k, v)) is None:
            self.line.not_int8 = "neither Halo nor comfy-kitchen has a kernel for the call"
            return None
        name, kernel, in_place = found
        timed = q[:1, :_TIMED_QUERIES], k[:1], v[:1], scale
        sizes = timed[0].shape[:3].numel().bit_length(), k.shape[1].bit_length(), q.shape[3]
        question = ("attention", name, q.dtype, *sizes)
        if time_ratio(question, q.device, lambda: kernel(*timed), lambda: _exact(*timed)) > 1:
            self.line.not_int8 = f"{name} is slower at this size on this card"
            return None
        self.line.int8 = name
        return (in_place if is_spare else kernel)(q, k, v, scale)

    def __call__(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            self.line.left = "torch.compile traces the model"
        elif self.line.is_bypassed:
            self.line.left = "its block is left to ComfyUI"
        elif self.line.failure is None:
            try:
                if (result := self._attempt(function, *arguments, **keywords)) is not None:
                    return result
            except Exception as error:  # Cancel is not one
                self.line.failure = failure(error)
        return function(*arguments, **keywords)

    def _attempt(
        self,
        function: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *later: Any,
        **keywords: Any,
    ) -> Tensor | None:
        if not self.is_int8 and q.numel() * k.shape[-2] < _SMALL:
            return None
        if is_training(q) or k.requires_grad or v.requires_grad or later:
            return None
        if mask is not None or keywords.get("enable_gqa") or k.shape != v.shape:
            self.line.left = "the model's attention has a mask, or heads of unlike sizes"
            return None
        if not (q.dtype == k.dtype == v.dtype and (q.element_size() == 2 or not q.is_cuda)):
            self.line.left = "the model's attention is not in 16 bits"
            return None
        if q.dim() != 3 + skip_reshape or k.dim() != q.dim() or len(q) > host.SDP_BATCH_LIMIT:
            return None
        q, k, v = (
            x.transpose(1, 2) if skip_reshape else x.unflatten(2, (heads, -1)) for x in (q, k, v)
        )
        if (len(q), *q.shape[2:]) != (len(k), *k.shape[2:]):
            return None
        is_precise = keywords.get("low_precision_attention") is False or (
            host.get_attn_precision(attn_precision, q.dtype) == torch.float32
        )
        scale, result = keywords.get("scale"), None
        if _is_default(function):
            result = self.attend(q, k, v, scale, is_precise)
        elif is_precise or (result := self._in_int8(q, k, v, scale)) is None:
            self.line.left = _BY_LAUNCH
            return None
        return result.transpose(1, 2) if skip_output_reshape else result.flatten(2)


def in_place_of(function: Any, options: Mapping[str, Any]) -> Attention | None:
    """Halo's attention, if a call of ComfyUI's ``function`` with these options would come to it."""
    chosen = options.get(SLOT)
    return chosen if isinstance(chosen, Attention) and _is_default(function) else None
