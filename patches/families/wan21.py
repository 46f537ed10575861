"""Wan 2.1's VAE, which Qwen-Image shares: per-pixel RMS norms, and zeros before the first frame."""

from __future__ import annotations

from ...engine.ir import DepthToSpace, Input, Program
from . import adapters, blocks
from .builder import TRAILING, Builder
from .reader import Network, Tree

NAME = "Wan 2.1"


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.upsamples.0.residual.0.gamma")


def has_encoder(tree: Tree) -> bool:
    return tree.has("encoder.downsamples.0.residual.0.gamma")


def decode(tree: Tree) -> Network:
    program = _decoder(tree)
    return Network(program, (program.input.channels, 2, 4, 4))


def encode(tree: Tree) -> Network:
    program = _encoder(tree)
    return Network(program, (program.input.channels, 5, 32, 32), adapters.whole_latents(4))


def _decoder(tree: Tree) -> Program:
    net = Builder(tree, Input(tree.shape("conv2.weight")[1]), "zero")
    x = blocks.wan_middle(net, "decoder.middle", net.conv(net.conv(0, "conv2"), "decoder.conv1"))
    for name in tree.children("decoder.upsamples"):
        if tree.has(f"{name}.residual"):
            x = blocks.wan_block(net, name, x)
            continue
        if tree.has(f"{name}.time_conv"):
            x = net.conv(x, f"{name}.time_conv", shuffle=DepthToSpace(2), first_frame="detach")
        x = net.conv(net.upsample(x), f"{name}.resample.1")
    x = net.conv(x, "decoder.head.2", norm=blocks.rms_norm(net, "decoder.head.0", x))
    return net.finish(x, ("decoder.", "conv2."))


def _encoder(tree: Tree) -> Program:
    net = Builder(tree, Input(tree.shape("encoder.conv1.weight")[1]), "zero")
    x = net.conv(0, "encoder.conv1")
    for name in tree.children("encoder.downsamples"):
        if tree.has(f"{name}.residual"):
            x = blocks.wan_block(net, name, x)
            continue
        x = net.conv(x, f"{name}.resample.1", stride=(1, 2), padding=TRAILING)
        if tree.has(f"{name}.time_conv"):
            x = net.conv(x, f"{name}.time_conv", stride=(2, 1), first_frame="pass")
    x = blocks.wan_middle(net, "encoder.middle", x)
    x = net.conv(x, "encoder.head.2", norm=blocks.rms_norm(net, "encoder.head.0", x))
    return net.finish(net.mean(x, "conv1"), ("encoder.", "conv1."))
