"""Pins ComfyUI-GGUF's offloaded weights where they lie, as ComfyUI pins its own.

Pinning a weight takes as long as many copies of it, so a pin lasts until the model is unloaded, a
patcher without Halo loads it, or the patcher that last loaded it is freed. A pin holds its memory,
which is thus never freed while registered.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ..operands import gguf


class _Pin(NamedTuple):
    address: int
    release: weakref.finalize[..., Any]


_pins: weakref.WeakKeyDictionary[nn.Module, _Pin] = weakref.WeakKeyDictionary()
#: By ComfyUI's model, the id of the patcher that last loaded it for Halo.
_loaders: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def pin(module: Any, device: torch.device) -> None:
    """Does nothing for another class of weight, or if ComfyUI refuses."""
    if not gguf.is_its_tensor(module.weight):
        return
    _release_if_moved(module)
    weight = gguf.plain(module.weight).detach()
    if module not in _pins and management.pin_memory(weight):
        release = weakref.finalize(module, _unpin, weight, device)
        release.atexit = False
        _pins[module] = _Pin(weight.data_ptr(), release)


@contextmanager
def kept(patcher: Any) -> Iterator[None]:
    """Surrounds a load for Halo. Only the weights that it moves lose their pins."""
    _loaders.pop(patcher.model, None)
    try:
        with gguf.leaving_the_file(patcher):
            yield
    finally:
        _loaders[patcher.model] = id(patcher)
        for module in _pinned(patcher):
            _release_if_moved(module)


def on_detach(patcher: Any, is_unloaded: bool) -> None:
    """ComfyUI calls it when it unloads the model, before it loads it again, and when any clone of
    the patcher is freed."""
    if is_unloaded or _loaders.get(patcher.model) == id(patcher):
        for module in _pinned(patcher):
            _pins.pop(module).release()


def _pinned(patcher: Any) -> set[nn.Module]:
    return {*_pins}.intersection(patcher.model.modules()) if _pins else set()


def _release_if_moved(module: Any) -> None:
    if module in _pins and gguf.plain(module.weight).data_ptr() != _pins[module].address:
        _pins.pop(module).release()


def _unpin(weight: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # a copy may still read it
    management.unpin_memory(weight)
