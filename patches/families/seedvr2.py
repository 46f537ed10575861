"""SeedVR2's VAE: GroupNorm over each frame, and the first frame repeated before itself."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from ...engine.ir import Input, Program
from ...kernels_native.frame_io import ValueMap
from . import adapters
from .builder import TRAILING, Builder
from .reader import Network, Tree

NAME = "SeedVR2"

# Decoding divides by this; the wrapper's format_encoded multiplies by it.
_LATENT_SCALE = 0.9152


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.up_blocks.2.upsamplers.0.upscale_conv.weight")


def has_encoder(tree: Tree) -> bool:
    return tree.has("encoder.mid_block.attentions.0") and tree.rank("encoder.conv_in") == 5


def decode(tree: Tree) -> Network:
    program = _decoder(tree)
    channels = program.input.channels
    return Network(program, (channels, 2, 4, 4), partial(_uncollapsed, channels))


def encode(tree: Tree) -> Network:
    program = _encoder(tree)
    return Network(
        program, (program.input.channels, 5, 32, 32), _with_time, adapters.without_single_time
    )


def _uncollapsed(channels: int, latent: Tensor) -> Tensor:
    """A latent may come as ``[N, C * T, H, W]``."""
    collapsed = latent.dim() == 4 and latent.shape[1] % channels == 0
    return latent.unflatten(1, (channels, -1)) if collapsed else latent


def _with_time(pixels: Tensor) -> Tensor:
    return pixels.unsqueeze(2) if pixels.dim() == 4 else pixels


def _block(net: Builder, name: str, x: int) -> int:
    skip = net.conv(x, f"{name}.conv_shortcut") if net.tree.has(f"{name}.conv_shortcut") else x
    x = net.conv(x, f"{name}.conv1", norm=net.group_norm(f"{name}.norm1", x))
    return net.conv(x, f"{name}.conv2", norm=net.group_norm(f"{name}.norm2", x), residual=skip)


def _middle(net: Builder, name: str, x: int) -> int:
    x = _block(net, f"{name}.resnets.0", x)
    attention = f"{name}.attentions.0"
    norm = net.group_norm(f"{attention}.group_norm", x, silu=False)
    x = net.attention(x, norm, tuple(f"{attention}.to_{n}" for n in "qkv"), f"{attention}.to_out.0")
    return _block(net, f"{name}.resnets.1", x)


def _decoder(tree: Tree) -> Program:
    first = Input(tree.shape("decoder.conv_in.weight")[1], ValueMap(1 / _LATENT_SCALE))
    net = Builder(tree, first, "replicate")
    x = _middle(net, "decoder.mid_block", net.conv(0, "decoder.conv_in"))
    for level in tree.children("decoder.up_blocks"):
        for name in tree.children(f"{level}.resnets"):
            x = _block(net, name, x)
        for name in tree.children(f"{level}.upsamplers"):
            time_factor = tree.shape(f"{name}.upscale_conv.weight")[0] // (4 * net.channels(x))
            x = net.conv(net.upsample(x, time_factor, f"{name}.upscale_conv"), f"{name}.conv")
    x = net.conv(x, "decoder.conv_out", norm=net.group_norm("decoder.conv_norm_out", x))
    return net.finish(x, ("decoder.", "post_quant_conv."))


def _encoder(tree: Tree) -> Program:
    net = Builder(tree, Input(tree.shape("encoder.conv_in.weight")[1]), "replicate")
    x = net.conv(0, "encoder.conv_in")
    for level in tree.children("encoder.down_blocks"):
        for name in tree.children(f"{level}.resnets"):
            x = _block(net, name, x)
        for name in tree.children(f"{level}.downsamplers"):
            in_time = tree.shape(f"{name}.conv.weight")[2] > 1
            x = net.conv(x, f"{name}.conv", stride=(2 if in_time else 1, 2), padding=TRAILING)
    x = _middle(net, "encoder.mid_block", x)
    x = net.mean(x, "encoder.conv_out", norm=net.group_norm("encoder.conv_norm_out", x))
    return net.finish(x, ("encoder.", "quant_conv."))
