"""``patch_model``: a diffusion model's quantized linear layers on Halo's kernels."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from comfy.patcher_extension import CallbacksMP
from torch import nn

from ..kernels_native._linear_backend import select
from ._model_blocks import is_linear, recognise
from ._model_layers import FORMATS, BlockForward, LayerForward, format_obstacle
from ._model_report import ModelReport, stock

KEY = "halo"
_ROOT = "diffusion_model"
_OURS = (LayerForward, BlockForward)


def patch_model(model: Any, *, tile_feed_forward: bool = True) -> Any:
    """A clone of a ModelPatcher whose int8 and fp8 linear layers run on Halo's kernels.

    ``model`` is left as it was. The clone's ``get_attachment("halo")`` is a ``ModelReport``.
    """
    if not hasattr(model, "add_object_patch") or not hasattr(model.model, _ROOT):
        raise TypeError(f"model must be a ComfyUI MODEL, not {type(model).__name__}")
    patched = model.clone()
    patched.object_patches = {
        key: patch for key, patch in patched.object_patches.items() if not isinstance(patch, _OURS)
    }
    modules = dict(_walk(patched, _ROOT, getattr(patched.model, _ROOT)))
    taken = set(_taken_by_others(patched, modules))

    report = ModelReport()
    layers = _layers(patched, modules, taken, report)
    blocks = _blocks(modules, taken, layers, tile_feed_forward)
    for block in blocks.values():
        if block.up is not None:
            report.paths |= {layer.name: layer.tiled_path for layer in (block.up, block.down)}
    for name, forward in (layers | blocks).items():
        patched.add_object_patch(f"{name}.forward", forward)

    patched.set_attachments(KEY, report)
    for event, callback in ((CallbacksMP.ON_CLONE, _rebind), (CallbacksMP.ON_CLEANUP, _publish)):
        patched.remove_callbacks_with_key(event, KEY)
        patched.add_callback_with_key(event, KEY, callback)
    report.publish()
    return patched


def _walk(patcher: Any, name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Parents first, and as loaded: the shared tree may still hold another clone's modules."""
    module = patcher.object_patches_backup.get(name, module)
    if isinstance(module, nn.Module):
        yield name, module
        for child_name, child in module.named_children():
            yield from _walk(patcher, f"{name}.{child_name}", child)


def _taken_by_others(patcher: Any, modules: dict[str, nn.Module]) -> Iterator[str]:
    """The modules that earlier nodes replace, with all inside them, or give another forward."""
    for key, patch in patcher.object_patches.items():
        owner, _, attribute = key.rpartition(".")
        if attribute in ("forward", "_forward", "forward_comfy_cast_weights"):
            yield owner
        # torch.compile's wrapper passes attributes through to the module that it was given.
        elif key in modules and getattr(patch, "_orig_mod", patch) is not modules[key]:
            yield from (name for name in modules if f"{name}.".startswith(f"{key}."))


def _layers(
    patcher: Any, modules: dict[str, Any], taken: set[str], report: ModelReport
) -> dict[str, LayerForward]:
    layers = {}
    for name, module in modules.items():
        if not is_linear(module) or getattr(module, "quant_format", None) is None:
            continue
        reason = "another node replaces the layer" if name in taken else format_obstacle(module)
        if reason is None:
            kind = FORMATS[module.quant_format]
            backend = select(patcher.load_device, kind == "fp8")
            # The reference is slower than stock, so it runs only on request.
            if backend.is_native or os.environ.get("HALO_BACKEND") == "torch":
                why = f" ({backend.reason})" if backend.reason else ""
                path = f"Halo {kind} on {backend.name}{why}"
                layers[name] = LayerForward(name, module, path, report)
            reason = backend.reason
        report.paths[name] = layers[name].path if name in layers else stock(reason)
    return layers


def _blocks(
    modules: dict[str, nn.Module], taken: set[str], layers: dict[str, LayerForward], tile: bool
) -> dict[str, BlockForward]:
    blocks: dict[str, BlockForward] = {}
    covered = set(taken)
    for name, module in modules.items():
        if not layers or name in covered or (found := recognise(module)) is None:
            continue
        inside = {inner for inner, _ in module.named_modules(prefix=name)}
        up, down = f"{name}.{found.up}", f"{name}.{found.down}"
        if down in layers and up in modules and not (inside - {up}) & taken:
            tiled_up = layers.get(up) if tile else None
            blocks[name] = BlockForward(
                name, module, up, modules[up], tiled_up, found.activation, layers[down]
            )
            covered |= inside
    return blocks


def _rebind(source: Any, clone: Any) -> None:
    """The compile and multi-GPU nodes make clones around a model that they load afresh."""
    if clone.model is not source.model:
        for key, patch in clone.object_patches.items():
            if isinstance(patch, _OURS):
                clone.object_patches[key] = patch.on(clone.model)


def _publish(patcher: Any) -> None:
    patcher.get_attachment(KEY).publish()
