"""Wan 2.2's VAE: Wan 2.1's blocks on 2x2 patches, with a skip around each whole stage.

Qwen-Image 2.1 is the same network for single images, with one time tap and no patches.
"""

from __future__ import annotations

from ...engine.ir import DepthToSpace, Input, Program, Skip
from . import adapters, blocks
from .builder import TRAILING, Builder, channel_major
from .reader import Network, Tree

NAME = "Wan 2.2"


def name(tree: Tree) -> str:
    network = "decoder" if has_decoder(tree) else "encoder"
    return "Qwen-Image 2.1" if _for_images(tree, network) else NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.upsamples.0.upsamples.0.residual.0.gamma")


def has_encoder(tree: Tree) -> bool:
    return tree.has("encoder.downsamples.0.downsamples.0.residual.0.gamma")


def _for_images(tree: Tree, network: str) -> bool:
    return tree.shapes.get(f"{network}.head.2.weight", ())[2:3] == (1,)


def _patch(tree: Tree, images: bool) -> int:
    patch = 1 if images else 2
    tree.expect("", "patch_size", patch)
    return patch


def decode(tree: Tree) -> Network:
    images = _for_images(tree, "decoder")
    program = _decoder(tree, _patch(tree, images))
    network = Network(program, (program.input.channels, 2, 4, 4))
    return adapters.for_images(network) if images else adapters.without_stills(network)


def encode(tree: Tree) -> Network:
    images = _for_images(tree, "encoder")
    program = _encoder(tree, _patch(tree, images))
    network = Network(program, (program.input.channels, 5, 32, 32), adapters.whole_latents(4))
    return adapters.for_images(network) if images else adapters.without_stills(network)


def _decoder(tree: Tree, patch: int) -> Program:
    net = Builder(tree, Input(tree.shape("conv2.weight")[1]), "zero")
    x = blocks.wan_middle(net, "decoder.middle", net.conv(net.conv(0, "conv2"), "decoder.conv1"))
    for level in tree.children("decoder.upsamples"):
        entry = x
        for name in tree.children(f"{level}.upsamples"):
            if tree.has(f"{name}.residual"):
                x = blocks.wan_block(net, name, x)
                continue
            time_factor = 2 if tree.has(f"{name}.time_conv") else 1
            if time_factor == 2:
                x = net.conv(x, f"{name}.time_conv", shuffle=DepthToSpace(2), first_frame="detach")
            repeat = 4 * time_factor * net.channels(x) // net.channels(entry)
            skip = Skip(entry, maps=channel_major(time_factor, 2, repeat), time_factor=time_factor)
            x = net.conv(net.upsample(x), f"{name}.resample.1", skip=skip)
    x = net.conv(x, "decoder.head.2", norm=blocks.rms_norm(net, "decoder.head.0", x))
    return net.finish(x, ("decoder.", "conv2."), patch)


def _encoder(tree: Tree, patch: int) -> Program:
    first = Input(tree.shape("encoder.conv1.weight")[1] // patch**2, patch=patch)
    net = Builder(tree, first, "zero")
    x = net.conv(0, "encoder.conv1")
    for level in tree.children("encoder.downsamples"):
        entry, time_factor, side = x, 1, 1
        for name in tree.children(f"{level}.downsamples"):
            if tree.has(f"{name}.residual"):
                x = blocks.wan_block(net, name, x)
                continue
            x = net.conv(x, f"{name}.resample.1", stride=(1, 2), padding=TRAILING)
            side = 2
            if tree.has(f"{name}.time_conv"):
                x = net.conv(x, f"{name}.time_conv", stride=(2, 1), first_frame="pass")
                time_factor = 2
        x = net.pool(entry, time_factor, side, onto=x, history="zero")
    x = blocks.wan_middle(net, "encoder.middle", x)
    x = net.conv(x, "encoder.head.2", norm=blocks.rms_norm(net, "encoder.head.0", x))
    return net.finish(net.mean(x, "conv1"), ("encoder.", "conv1."))
