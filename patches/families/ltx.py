"""The VAEs of LTX-Video and LTX-2: PixelNorm on 4x4 patches, and a decoder that looks ahead.

Their block lists come from each file's metadata, so every block is read from the built tree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.ir import DepthToSpace, Input, Norm, Skip
from ...kernels_native.norm import Border, NormShape
from . import adapters
from .builder import Builder, channel_major
from .reader import Network, Parameters, Tree, Unrecognised, WeightAndBias
from .transformers import ltx as transformer

NAME = "LTX"

_PIXEL_NORM = NormShape("rms", silu=True, eps=1e-8)
_BORDERS: dict[str, Border] = {"zeros": "zero", "reflect": "reflect", "replicate": "replicate"}
_EMBEDDER = ("timestep_embedder.linear_1", "timestep_embedder.linear_2")
_MULTIPLIER = "decoder.timestep_scale_multiplier"


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    first_conv = "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight"
    return tree.has(first_conv) or tree.has("decoder.conv_in_x_t")


def has_encoder(tree: Tree) -> bool:
    return tree.has("encoder.down_blocks.0.res_blocks.0.conv1.conv.weight")


def _builder(tree: Tree, network: str, first: Input, ahead: int = 0) -> Builder:
    mode = tree.setting(f"{network}.conv_in.conv", "padding_mode")
    return Builder(tree, first, "replicate", _BORDERS.get(mode, "zero"), ahead)


def _latent_statistics(tree: Tree) -> list[Callable[[], Tensor]]:
    return [tree.tensor("per_channel_statistics", f"{name}-of-means") for name in ("mean", "std")]


# The timestep is one constant, so all that it does is give each norm a gain and a shift.


def _embedding(embedder: str, timestep: float, parameters: Parameters) -> WeightAndBias:
    time = timestep * parameters.plain(_MULTIPLIER)
    angles = time * 1e4 ** (torch.arange(128, device=time.device) / -128)
    x = torch.cat((angles.cos(), angles.sin()))
    for index, name in enumerate(_EMBEDDER):
        with parameters.layer(f"{embedder}.{name}") as (weight, bias):
            x = F.linear(F.silu(x) if index else x, weight.float())
            x = x if bias is None else x + bias
    return x, None


def _modulation(embedder: str, table: str, which: int, parameters: Parameters) -> WeightAndBias:
    rows = parameters.plain(table)
    with parameters.layer(embedder) as (embedding, _):
        shift, scale = (rows + embedding.view_as(rows))[2 * which : 2 * which + 2]
    return 1 + scale, shift


def _norm(net: Builder, x: int, embedder: str = "", table: str = "", which: int = 0) -> Norm:
    if not net.tree.has(table):
        return net.norm(None, x, _PIXEL_NORM)
    uses = [f"{embedder}.{layer}.{part}" for layer in _EMBEDDER for part in ("weight", "bias")]
    timestep = float(net.tree.setting("", "decode_timestep"))
    net.derive(embedder, (), partial(_embedding, embedder, timestep), _MULTIPLIER, *uses)
    modulation = partial(_modulation, embedder, table, which)
    layer = net.derive(f"{table}.{which}", (net.channels(x),), modulation, table)
    return net.norm(layer, x, _PIXEL_NORM)


def _negated_mean(channels: int, parameters: Parameters) -> WeightAndBias:
    return torch.full((channels, channels), -1 / channels, device=parameters.device), None


def _block(net: Builder, name: str, x: int, embedder: str = "") -> int:
    if net.tree.has(f"{name}.per_channel_scale1"):
        raise Unrecognised("it adds noise that depends on where ComfyUI cuts its chunks")
    skip, table, channels = x, f"{name}.scale_shift_table", net.channels(x)
    net.tree.expect(name, "timestep_conditioning", net.tree.has(table))
    if net.tree.has(f"{name}.conv_shortcut"):
        # A LayerNorm is an RMS norm of what is left once the mean is taken away.
        mean = net.derive(f"{name}.mean", (channels, channels), partial(_negated_mean, channels))
        centred = net.conv(x, mean, residual=x)
        eps = float(net.tree.setting(f"{name}.norm3.norm", "eps"))
        norm = net.norm(f"{name}.norm3.norm", centred, NormShape("rms", eps=eps))
        skip = net.conv(centred, f"{name}.conv_shortcut", norm=norm)
    x = net.conv(x, f"{name}.conv1", norm=_norm(net, x, embedder, table, 0))
    return net.conv(x, f"{name}.conv2", norm=_norm(net, x, embedder, table, 1), residual=skip)


def _blocks(net: Builder, name: str, x: int) -> int:
    if net.tree.has(f"{name}.conv1"):
        return _block(net, name, x)
    net.tree.expect(name, "timestep_conditioning", net.tree.has(f"{name}.time_embedder"))
    for inner in net.tree.children(f"{name}.res_blocks"):
        x = _block(net, inner, x, f"{name}.time_embedder")
    return x


def _stride(tree: Tree, module: str) -> tuple[int, int]:
    time_factor, rows, columns = stride = tree.setting(module, "stride")
    if rows != columns or max(stride) > 2:
        raise Unrecognised(f"{module} has the stride {stride}")
    return time_factor, rows


def decode(tree: Tree) -> Network:
    if tree.has("decoder.conv_in_x_t"):
        return transformer.decode(tree)
    channels, ahead = tree.inputs("decoder.conv_in"), int(not tree.setting("decoder", "causal"))
    net = _builder(tree, "decoder", Input(channels), ahead)
    tree.expect("decoder", "timestep_conditioning", tree.has(_MULTIPLIER))
    x = net.conv(0, "decoder.conv_in")
    for name in tree.children("decoder.up_blocks"):
        if not tree.has(f"{name}.conv"):
            x = _blocks(net, name, x)
            continue
        time_factor, side = _stride(tree, name)
        maps = channel_major(time_factor, side)
        skip = (
            Skip(x, maps=maps, time_factor=time_factor) if tree.setting(name, "residual") else None
        )
        x = net.conv(x, f"{name}.conv", shuffle=DepthToSpace(time_factor, side, maps), skip=skip)
    norm = _norm(net, x, "decoder.last_time_embedder", "decoder.last_scale_shift_table")
    x = net.conv(x, "decoder.conv_out", norm=norm)
    program = net.finish(x, ("decoder.",), tree.setting("decoder", "patch_size"))
    statistics = _latent_statistics(tree)
    is_noised = tree.setting("", "timestep_conditioning")
    noise_share = float(tree.setting("", "decode_noise_scale")) if is_noised else None

    def prepare(latent: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        if noise_share is not None:
            # Drawn where and as ComfyUI draws it, so that one seed gives one picture.
            noise = torch.randn_like(latent.to(device, dtype)).to(latent.device).float()
            latent = latent.float().lerp(noise, noise_share)
        mean, deviation = (adapters.per_channel(values(), latent) for values in statistics)
        return latent * deviation + mean

    return Network(program, (channels, 2, 2, 2), prepare=prepare, derived=net.derived)


def encode(tree: Tree) -> Network:
    patch = tree.setting("encoder", "patch_size")
    net = _builder(tree, "encoder", Input(tree.inputs("encoder.conv_in") // patch**2, patch=patch))
    x = net.conv(0, "encoder.conv_in")
    for name in tree.children("encoder.down_blocks"):
        if tree.has(f"{name}.conv.weight"):
            x = net.conv(x, name, stride=_stride(tree, f"{name}.conv"))
        elif tree.has(f"{name}.conv"):
            cell = _stride(tree, name)
            x = net.pool(x, *cell, onto=net.pool(net.conv(x, f"{name}.conv"), *cell))
        else:
            x = _blocks(net, name, x)
    # The mean; what follows it is the log-variance.
    channels = tree.setting("encoder", "latent_channels")
    x = net.conv(x, "encoder.conv_out", norm=_norm(net, x), channels=channels)
    program, statistics = net.finish(x, ("encoder.",)), _latent_statistics(tree)

    def postprocess(latent: Tensor, given: Sequence[int]) -> Tensor:
        mean, deviation = (adapters.per_channel(values(), latent) for values in statistics)
        return ((latent - mean) / deviation).to(latent.dtype)

    probe = (program.input.channels, 9, 64, 64)
    return Network(program, probe, adapters.whole_latents(8), postprocess, derived=net.derived)
