"""The image VAE of SD, SDXL, Flux and Flux 2: GroupNorm over each image, and no time axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from ...engine.ir import Input, Norm, Program
from . import adapters
from .builder import TRAILING, Builder
from .reader import Network, Tree, Unrecognised

NAME = "SD/SDXL/Flux"

#: (builder, layer, source, whether SiLU follows)
MakeNorm = Callable[[Builder, str, int, bool], Norm]


def name(tree: Tree) -> str:
    return "Flux 2" if _is_packed(tree) else NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.conv_in.weight") and has_levels_from_the_top(tree)


def has_encoder(tree: Tree) -> bool:
    """Hunyuan's image VAE uses the same names, but narrows its channels to downsample."""
    return (
        tree.rank("encoder.conv_in") == 4
        and tree.has("encoder.mid.attn_1")
        and (
            tree.shapes.get("encoder.down.0.downsample.conv.weight")
            == tree.shapes.get("encoder.down.0.block.0.conv2.weight")
        )
    )


def has_levels_from_the_top(tree: Tree) -> bool:
    """Hunyuan's later VAEs use the same names, but number their decoder's levels the other way."""
    return tree.has("decoder.up.1.upsample") and not tree.has("decoder.up.0.upsample")


def _is_packed(tree: Tree) -> bool:
    return getattr(tree.model, "bn", None) is not None


def decode(tree: Tree) -> Network:
    program = _decoder(tree)
    network = adapters.for_images(Network(program, (program.input.channels, 1, 4, 4)))
    return _unpacking(tree, network) if _is_packed(tree) else network


def encode(tree: Tree) -> Network:
    program = _encoder(tree)
    network = adapters.for_images(Network(program, (program.input.channels, 1, 32, 32)))
    return _packing(tree, network) if _is_packed(tree) else network


def _latent_statistics(tree: Tree) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Flux 2's latent is 2x2 patches under a frozen BatchNorm."""
    mean, variance = tree.tensor("bn", "running_mean"), tree.tensor("bn", "running_var")
    eps = tree.setting("", "bn_eps")
    tree.expect("", "ps", (2, 2))
    if tree.has("bn"):
        raise Unrecognised("its latent's BatchNorm has parameters")
    return lambda like: (
        adapters.per_channel(mean(), like),
        (adapters.per_channel(variance(), like) + eps).sqrt(),
    )


def _unpacking(tree: Tree, network: Network) -> Network:
    statistics, channels = _latent_statistics(tree), 4 * network.program.input.channels

    def enter(latent: Tensor) -> Tensor:
        latent = latent[:, :, 0] if latent.dim() == 5 else latent
        if latent.dim() != 4 or latent.shape[1] != channels:
            return latent
        mean, deviation = statistics(latent)
        return F.pixel_shuffle(latent * deviation + mean, 2).unsqueeze(2)

    return replace(network, probe=(channels, 2, 2), enter=enter)


def _packing(tree: Tree, network: Network) -> Network:
    statistics = _latent_statistics(tree)

    def leave(result: Tensor, given: Sequence[int]) -> Tensor:
        latent = F.pixel_unshuffle(result.squeeze(2), 2)
        mean, deviation = statistics(latent)
        return ((latent - mean) / deviation).to(result.dtype)

    return replace(network, leave=leave)


def block(net: Builder, name: str, x: int, norm: MakeNorm = Builder.group_norm) -> int:
    net.ignore(f"{name}.temb_proj")
    skip = net.conv(x, f"{name}.nin_shortcut") if net.tree.has(f"{name}.nin_shortcut") else x
    x = net.conv(x, f"{name}.conv1", norm=norm(net, f"{name}.norm1", x, True))
    return net.conv(x, f"{name}.conv2", norm=norm(net, f"{name}.norm2", x, True), residual=skip)


def middle(
    net: Builder, name: str, x: int, norm: MakeNorm = Builder.group_norm, whole_clip: bool = False
) -> int:
    x = block(net, f"{name}.block_1", x, norm)
    attention = f"{name}.attn_1"
    layers = tuple(f"{attention}.{part}" for part in "qkv"), f"{attention}.proj_out"
    x = net.attention(x, norm(net, f"{attention}.norm", x, False), *layers, whole_clip)
    return block(net, f"{name}.block_2", x, norm)


def blocks(tree: Tree, level: str) -> list[str]:
    """ComfyUI counts a level's blocks by a setting, and a decoder has one more."""
    network, _, _ = level.partition(".")
    count = len(tree.modules[f"{level}.block"]._modules)
    tree.expect(network, "num_res_blocks", count - (network == "decoder"))
    return list(tree.children(f"{level}.block"))


def start_decoder(tree: Tree, net_for: Callable[[Input], Builder]) -> tuple[Builder, int]:
    if getattr(tree.setting("", "decoder"), "tanh_out", False):
        raise Unrecognised("its decoder ends in tanh")
    layers = ["post_quant_conv"] * tree.has("post_quant_conv") + ["decoder.conv_in"]
    net, x = net_for(Input(tree.inputs(layers[0]))), 0
    for layer in layers:
        x = net.conv(x, layer)
    return net, x


def finish_decoder(net: Builder, x: int) -> Program:
    x = net.conv(x, "decoder.conv_out", norm=net.group_norm("decoder.norm_out", x))
    return net.finish(x, ("decoder.", "post_quant_conv."))


def finish_encoder(net: Builder, x: int) -> Program:
    if getattr(net.tree.setting("", "regularization"), "sample", True):
        raise Unrecognised("its encoder does not return the mean")
    norm = net.group_norm("encoder.norm_out", x)
    if net.tree.has("quant_conv"):
        x = net.mean(net.conv(x, "encoder.conv_out", norm=norm), "quant_conv")
    else:
        x = net.mean(x, "encoder.conv_out", norm=norm)
    return net.finish(x, ("encoder.", "quant_conv."))


def _decoder(tree: Tree) -> Program:
    tree.expect("decoder", "carried", False)
    net, x = start_decoder(tree, lambda first: Builder(tree, first, "zero"))
    x = middle(net, "decoder.mid", x)
    for level in reversed(list(tree.children("decoder.up"))):
        for name in blocks(tree, level):
            x = block(net, name, x)
        if tree.has(f"{level}.upsample"):
            x = net.conv(net.upsample(x), f"{level}.upsample.conv")
    return finish_decoder(net, x)


def _encoder(tree: Tree) -> Program:
    tree.expect("encoder", "carried", False)
    net = Builder(tree, Input(tree.inputs("encoder.conv_in")), "zero")
    x = net.conv(0, "encoder.conv_in")
    for level in tree.children("encoder.down"):
        for name in blocks(tree, level):
            x = block(net, name, x)
        if tree.has(f"{level}.downsample"):
            x = net.conv(x, f"{level}.downsample.conv", stride=(1, 2), padding=TRAILING)
    return finish_encoder(net, middle(net, "encoder.mid", x))
