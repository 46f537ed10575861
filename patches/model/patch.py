"""``patch_model``: a diffusion model's blocks, attention and linear layers on Halo's kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import nn

from ...kernels_native.dispatch import Selected, select, slower_than_stock
from ...kernels_native.linear import FP8_LINEAR, INT8_LINEAR
from . import attention as seam
from .blocks import FusedForward, Shared, reader_of
from .estimate import prepare_sampling
from .failures import NO_ROOM, start_again, with_room
from .final_layer import FinalForward, is_final_layer
from .forwards import LayerForward, TiledForward
from .recognition import is_linear, recognise
from .report import REPLACED, BlockEntry, Entry, ModelReport, Path, stock
from .weights import FORMATS, format_obstacle

KEY = "halo"
_ROOT = "diffusion_model"
_OURS = (LayerForward, TiledForward, FusedForward, FinalForward)
_Forward = LayerForward | TiledForward | FusedForward | FinalForward
_BLOCK_REPLACED = "another node replaces the block, or a part of it"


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


def _passes_through(patch: Any, key: str, forward: _Forward) -> bool:
    """Whether ``patch`` still has the same module further in, as torch.compile's wrapper does."""
    inner = getattr(patch, "_orig_mod", patch)
    if forward.name == key or not isinstance(inner, nn.Module):
        return False
    try:
        return inner.get_submodule(forward.name.removeprefix(f"{key}.")) is forward.module
    except AttributeError:
        return False


def patch_model(
    model: Any,
    *,
    tile_feed_forward: bool = True,
    attention: str = "exact",
    convert_to_int8: bool = False,
) -> Any:
    """A clone of a ModelPatcher whose blocks, attention and 8-bit layers run on Halo's kernels.

    ``model`` is left as it was. The clone's ``get_attachment("halo")`` is a ``ModelReport``.
    """
    if not hasattr(model, "add_object_patch") or not hasattr(model.model, _ROOT):
        raise TypeError(
            f"model must be a ComfyUI MODEL, not {type(model).__name__}. Connect it to Load "
            "Diffusion Model, or to a checkpoint loader's MODEL."
        )
    if attention not in seam.MODES:
        raise ValueError(f"attention must be one of {', '.join(seam.MODES)}, not {attention!r}")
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
    tiled = _feed_forwards(modules, taken, layers, tile_feed_forward)
    for block in tiled.values():
        if block.up is not None:
            for layer in (block.up, block.down):
                layer.entry.planned = layer.tiled_path
    shared = Shared(convert_to_int8, report)
    fused = _blocks(patched, modules, taken, layers, report, shared, tile_feed_forward)
    if convert_to_int8 and not fused:
        report.notices["convert_to_int8 does nothing here: it acts only in fused blocks."] = None
    finals = {
        name: FinalForward(name, module)
        for name, module in modules.items()
        if fused and name not in taken and is_final_layer(module)
    }
    patched.object_patches.update(_keyed(layers, tiled, fused, finals))
    _choose_attention(patched, attention, modules, report)

    for stage, wrapper in (
        (WrappersMP.PREPARE_SAMPLING, prepare_sampling),
        (WrappersMP.APPLY_MODEL, start_again),
    ):
        patched.remove_wrappers_with_key(stage, KEY)
        if fused:
            patched.add_wrapper_with_key(stage, KEY, partial(wrapper, report))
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
    layers, selected_for = {}, cache(partial(_selected, patcher.load_device))
    for name, module in modules.items():
        if not is_linear(module) or getattr(module, "quant_format", None) is None:
            continue
        reason = REPLACED.reason if name in taken else format_obstacle(module)
        kind = FORMATS.get(module.quant_format, "")
        if (selected := None if reason else selected_for(kind)) is None:
            reason = reason or NO_ROOM
        else:
            if not slower_than_stock(selected.kernels.is_native):
                if selected.reason:
                    report.notices[f"No faster back end runs, because {selected.reason}."] = None
                kernels = f"{kind} on {selected.kernels.tier}"
                layers[name] = LayerForward(name, module, kernels, Entry(Path(kernels)))
                layers[name].time(patcher.load_device)
            reason = selected.reason
        report.entries[name] = layers[name].entry if name in layers else Entry(stock(reason))
    return layers


def _selected(device: Any, kind: str) -> Selected[Any] | None:
    op = FP8_LINEAR if kind == "fp8" else INT8_LINEAR
    return with_room(device, lambda: select(device).select(op))


def _feed_forwards(
    modules: dict[str, nn.Module], taken: set[str], layers: dict[str, LayerForward], tile: bool
) -> dict[str, TiledForward]:
    blocks: dict[str, TiledForward] = {}
    covered = set(taken)
    for name, module in modules.items():
        if not layers or name in covered or (found := recognise(module)) is None:
            continue
        inside = {inner for inner, _ in module.named_modules(prefix=name)}
        up, down = f"{name}.{found.up}", f"{name}.{found.down}"
        if down in layers and up in modules and not (inside - {up}) & taken:
            tiled_up = layers.get(up) if tile else None
            blocks[name] = TiledForward(name, module, found, tiled_up, layers[down])
            covered |= inside
    return blocks


def _blocks(
    patcher: Any,
    modules: dict[str, nn.Module],
    taken: set[str],
    layers: dict[str, LayerForward],
    report: ModelReport,
    shared: Shared,
    tile: bool,
) -> dict[str, FusedForward]:
    blocks = {}
    for name, module in modules.items():
        if (reader := reader_of(module)) is None:
            continue
        entry = report.blocks[name] = BlockEntry(reader.name)
        inside = [inner for inner, _ in module.named_modules(prefix=name)]
        own = {inner: layers[inner] for inner in inside if inner in layers}
        if not tile:
            entry.reason = "tile_feed_forward is off"
        elif taken.intersection(inside):
            entry.reason = _BLOCK_REPLACED
        else:
            block = FusedForward(name, module, own, entry, shared)
            entry.reason = block.obstacle(patcher.load_device, [*map(modules.get, inside)])
            if entry.reason is None:
                blocks[name] = block
                for layer in own.values():
                    layer.entry.planned = layer.fused_path
    return blocks


def _choose_attention(
    patcher: Any, mode: str, modules: dict[str, nn.Module], report: ModelReport
) -> None:
    options, line = patcher.model_options["transformer_options"], report.attention
    if isinstance(options.get(seam.SLOT), seam.Attention):
        del options[seam.SLOT]
    line.mode, line.obstacle = mode, seam.obstacle(mode, patcher, modules.values())
    if line.obstacle is None:
        options[seam.SLOT] = seam.Attention(mode, line)


def _keyed(*kinds: Mapping[str, _Forward]) -> dict[str, _Forward]:
    return {f"{name}.forward": forward for kind in kinds for name, forward in kind.items()}


def _rebind(source: Any, clone: Any) -> None:
    """The compile and multi-GPU nodes make clones around a model that they load afresh."""
    if clone.model is not source.model:
        patches, model = clone.object_patches.values(), clone.model
        layers = {p.name: p.on(model) for p in patches if isinstance(p, LayerForward)}
        larger = (p for p in patches if isinstance(p, TiledForward | FusedForward | FinalForward))
        blocks = {p.name: p.on(model, layers) for p in larger}
        clone.object_patches.update(_keyed(layers, blocks))


def _begin(patcher: Any) -> None:
    """Runs before each sampling, with every node's patches in place and outside compiled code."""
    report = patcher.get_attachment(KEY)
    report.block_failure = None
    chosen = patcher.model_options["transformer_options"].get(seam.SLOT)
    is_ours = isinstance(chosen, seam.Attention)
    report.attention.begin(None if is_ours else report.attention.obstacle or seam.BY_A_NODE)
    for name, block in report.blocks.items():
        if not isinstance(patcher.object_patches.get(f"{name}.forward"), FusedForward):
            block.reason = block.reason or _BLOCK_REPLACED
    for name, entry in report.entries.items():
        is_ours = isinstance(patcher.object_patches.get(f"{name}.forward"), LayerForward)
        entry.ran = REPLACED if entry.planned.kernels and not is_ours else None
        entry.failure = None
    for patch in patcher.object_patches.values():
        if isinstance(patch, _OURS):
            patch.watch.objection()


def _publish(patcher: Any) -> None:
    patcher.get_attachment(KEY).publish(has_run=True)
