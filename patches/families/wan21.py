"""Wan 2.1's VAE, which Qwen-Image shares: per-pixel RMS norms, and zeros before the first frame."""

from __future__ import annotations

from ...engine.ir import Input, Norm, Program
from ...kernels_native.norm import NormShape
from . import adapters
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


def rms_norm(net: Builder, layer: str, x: int, silu: bool = True) -> Norm:
    # x / max(length, 1e-12) * sqrt(channels)
    net.tree.expect(layer, "scale", net.channels(x) ** 0.5)
    shape = NormShape("rms", silu, floor=1e-12 * net.channels(x) ** -0.5)
    return net.norm(layer, x, shape, gain="gamma")


def block(net: Builder, name: str, x: int) -> int:
    skip = net.conv(x, f"{name}.shortcut") if net.tree.has(f"{name}.shortcut") else x
    x = net.conv(x, f"{name}.residual.2", norm=rms_norm(net, f"{name}.residual.0", x))
    return net.conv(
        x, f"{name}.residual.6", norm=rms_norm(net, f"{name}.residual.3", x), residual=skip
    )


def middle(net: Builder, name: str, x: int) -> int:
    x = block(net, f"{name}.0", x)
    norm = rms_norm(net, f"{name}.1.norm", x, silu=False)
    x = net.attention(x, norm, (f"{name}.1.to_qkv",), f"{name}.1.proj")
    return block(net, f"{name}.2", x)


def _decoder(tree: Tree) -> Program:
    net = Builder(tree, Input(tree.shape("conv2.weight")[1]), "zero")
    x = middle(net, "decoder.middle", net.conv(net.conv(0, "conv2"), "decoder.conv1"))
    for name in tree.children("decoder.upsamples"):
        if tree.has(f"{name}.residual"):
            x = block(net, name, x)
            continue
        if tree.has(f"{name}.time_conv"):
            x = net.conv(x, f"{name}.time_conv", split=2, first_frame="detach")
        x = net.conv(net.upsample(x), f"{name}.resample.1")
    x = net.conv(x, "decoder.head.2", norm=rms_norm(net, "decoder.head.0", x))
    return net.finish(x, ("decoder.", "conv2."))


def _encoder(tree: Tree) -> Program:
    net = Builder(tree, Input(tree.shape("encoder.conv1.weight")[1]), "zero")
    x = net.conv(0, "encoder.conv1")
    for name in tree.children("encoder.downsamples"):
        if tree.has(f"{name}.residual"):
            x = block(net, name, x)
            continue
        x = net.conv(x, f"{name}.resample.1", stride=(1, 2), padding=TRAILING)
        if tree.has(f"{name}.time_conv"):
            x = net.conv(x, f"{name}.time_conv", stride=(2, 1), first_frame="pass")
    x = middle(net, "encoder.middle", x)
    x = net.conv(x, "encoder.head.2", norm=rms_norm(net, "encoder.head.0", x))
    return net.finish(net.mean(x, "conv1"), ("encoder.", "conv1."))
