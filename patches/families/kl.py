"""The image VAE of SD, SDXL, Flux and Flux 2: GroupNorm over each image, and no time axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from ...engine.ir import Input, Program
from ...engine.kinds import input_channels
from . import adapters, blocks
from .builder import TRAILING, Builder
from .reader import Network, Tree, Unrecognised

NAME = "SD/SDXL/Flux"


def name(tree: Tree) -> str:
    return "Flux 2" if _is_packed(tree) else NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.conv_in.weight") and blocks.has_levels_from_the_top(tree)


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
    statistics, channels = _latent_statistics(tree), 4 * input_channels(network.program)

    def preprocess(latent: Tensor) -> Tensor:
        latent = latent[:, :, 0] if latent.dim() == 5 else latent
        if latent.dim() != 4 or latent.shape[1] != channels:
            return latent
        mean, deviation = statistics(latent)
        return F.pixel_shuffle(latent * deviation + mean, 2).unsqueeze(2)

    return replace(network, probe=(channels, 2, 2), preprocess=preprocess)


def _packing(tree: Tree, network: Network) -> Network:
    statistics = _latent_statistics(tree)

    def postprocess(result: Tensor, given: Sequence[int]) -> Tensor:
        latent = F.pixel_unshuffle(result.squeeze(2), 2)
        mean, deviation = statistics(latent)
        return ((latent - mean) / deviation).to(result.dtype)

    return replace(network, postprocess=postprocess)


def _decoder(tree: Tree) -> Program:
    tree.expect("decoder", "carried", False)
    net, x = blocks.start_kl_decoder(tree, lambda first: Builder(tree, first, "zero"))
    x = blocks.kl_middle(net, "decoder.mid", x)
    for level in reversed(list(tree.children("decoder.up"))):
        for name in blocks.level_blocks(tree, level):
            x = blocks.kl_block(net, name, x)
        if tree.has(f"{level}.upsample"):
            x = net.conv(net.upsample(x), f"{level}.upsample.conv")
    return blocks.finish_kl_decoder(net, x)


def _encoder(tree: Tree) -> Program:
    tree.expect("encoder", "carried", False)
    net = Builder(tree, Input(tree.inputs("encoder.conv_in")), "zero")
    x = net.conv(0, "encoder.conv_in")
    for level in tree.children("encoder.down"):
        for name in blocks.level_blocks(tree, level):
            x = blocks.kl_block(net, name, x)
        if tree.has(f"{level}.downsample"):
            x = net.conv(x, f"{level}.downsample.conv", stride=(1, 2), padding=TRAILING)
    return blocks.finish_kl_encoder(net, blocks.kl_middle(net, "encoder.mid", x))
