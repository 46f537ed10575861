"""``patch_model``: a diffusion model's quantized linear layers on Halo's kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from comfy.patcher_extension import CallbacksMP
from torch import nn

from ...kernels_native.dispatch import select, slower_than_stock
from ...kernels_native.linear import FP8_LINEAR, INT8_LINEAR
from .forwards import FORMATS, BlockForward, LayerForward, format_obstacle
from .recognition import is_linear, recognise
from .report import REPLACED, Entry, ModelReport, Path, stock

KEY = "halo"
_ROOT = "diffusion_model"
_OURS = (LayerForward, BlockForward)


class _ObjectPatches(dict[str, Any]):
    """Withdraws Halo's forwards from any module that a later node replaces.

    ComfyUI undoes patches in the order that it made them. It would put the old module's forward
    on the later node's module, and leave Halo's on the old one.
    """

    def __setitem__(self, key: str, patch: Any) -> None:
        for name in [name for name in self if name.startswith(f"{key}.")]:
            forward = self[name]
            if isinstance(forward, _OURS) and not _passes_through(patch, key, forward):
                del self[name]
        super().__setitem__(key, patch)

    def copy(self) -> _ObjectPatches:
        return _ObjectPatches(self)


def _passes_through(patch: Any, key: str, forward: LayerForward | BlockForward) -> bool:
    """Whether ``patch`` still has the same module further in, as torch.compile's wrapper does."""
    inner = getattr(patch, "_orig_mod", patch)
    if forward.name == key or not isinstance(inner, nn.Module):
        return False
    try:
        return inner.get_submodule(forward.name.removeprefix(f"{key}.")) is forward.module
    except AttributeError:
        return False


def patch_model(model: Any, *, tile_feed_forward: bool = True) -> Any:
    """A clone of a ModelPatcher whose int8 and fp8 linear layers run on Halo's kernels.

    ``model`` is left as it was. The clone's ``get_attachment("halo")`` is a ``ModelReport``.
    """
    if not hasattr(model, "add_object_patch") or not hasattr(model.model, _ROOT):
        raise TypeError(
            f"model must be a ComfyUI MODEL, not {type(model).__name__}. Connect it to Load "
            "Diffusion Model, or to a checkpoint loader's MODEL."
        )
    patched = model.clone()
    patched.object_patches = _ObjectPatches(
        (key, patch)
        for key, patch in patched.object_patches.items()
        if not isinstance(patch, _OURS)
    )
    modules = dict(_walk(patched, _ROOT, getattr(patched.model, _ROOT)))
    taken = set(_taken_by_others(patched, modules))

    report = ModelReport()
    layers = _layers(patched, modules, taken, report)
    blocks = _blocks(modules, taken, layers, tile_feed_forward)
    for block in blocks.values():
        if block.up is not None:
            for layer in (block.up, block.down):
                layer.entry.planned = layer.tiled_path
    patched.object_patches.update(_keyed(layers, blocks))

    patched.set_attachments(KEY, report)
    for event, callback in (
        (CallbacksMP.ON_CLONE, _rebind),
        (CallbacksMP.ON_PRE_RUN, _begin),
        (CallbacksMP.ON_CLEANUP, _publish),
    ):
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
        # torch.compile's wrapper passes all but its forward through to the module it was given.
        elif key in modules and getattr(patch, "_orig_mod", None) is modules[key]:
            yield key
        elif key in modules and patch is not modules[key]:
            yield from (name for name in modules if f"{name}.".startswith(f"{key}."))


def _layers(
    patcher: Any, modules: dict[str, Any], taken: set[str], report: ModelReport
) -> dict[str, LayerForward]:
    layers = {}
    for name, module in modules.items():
        if not is_linear(module) or getattr(module, "quant_format", None) is None:
            continue
        reason = REPLACED.reason if name in taken else format_obstacle(module)
        if reason is None:
            kind = FORMATS[module.quant_format]
            op = FP8_LINEAR if kind == "fp8" else INT8_LINEAR
            selected = select(patcher.load_device).select(op)
            if not slower_than_stock(selected.kernels.is_native):
                why = f" ({selected.reason})" if selected.reason else ""
                kernels = f"{kind} on {selected.kernels.tier}{why}"
                layers[name] = LayerForward(name, module, kernels, Entry(Path(kernels)))
            reason = selected.reason
        report.entries[name] = layers[name].entry if name in layers else Entry(stock(reason))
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
            blocks[name] = BlockForward(name, module, found, tiled_up, layers[down])
            covered |= inside
    return blocks


def _keyed(layers: dict[str, LayerForward], blocks: dict[str, BlockForward]) -> dict[str, object]:
    return {f"{name}.forward": forward for name, forward in (layers | blocks).items()}


def _rebind(source: Any, clone: Any) -> None:
    """The compile and multi-GPU nodes make clones around a model that they load afresh."""
    if clone.model is not source.model:
        patches, model = clone.object_patches.values(), clone.model
        layers = {p.name: p.on(model) for p in patches if isinstance(p, LayerForward)}
        blocks = {p.name: p.on(model, layers) for p in patches if isinstance(p, BlockForward)}
        clone.object_patches.update(_keyed(layers, blocks))


def _begin(patcher: Any) -> None:
    """Runs before each sampling, with every node's patches in place and outside compiled code."""
    for name, entry in patcher.get_attachment(KEY).entries.items():
        is_ours = isinstance(patcher.object_patches.get(f"{name}.forward"), LayerForward)
        entry.ran = REPLACED if entry.planned.kernels and not is_ours else None
    for patch in patcher.object_patches.values():
        if isinstance(patch, _OURS):
            patch.watch.objection()


def _publish(patcher: Any) -> None:
    patcher.get_attachment(KEY).publish(has_run=True)
