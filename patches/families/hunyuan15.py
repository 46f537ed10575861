"""HunyuanVideo 1.5's VAE: per-pixel RMS norms, shuffles with skips, attention across the clip."""

from __future__ import annotations

from ...engine.ir import ChannelMap, DepthToSpace, Input, Skip
from . import adapters, blocks
from .builder import Builder, phase_major
from .reader import Network, Tree

NAME = "HunyuanVideo 1.5"


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.conv_in.conv.weight") and tree.has("decoder.mid.block_1.norm1.gamma")


def has_encoder(tree: Tree) -> bool:
    return tree.has("encoder.conv_in.conv.weight") and tree.has("encoder.mid.block_1.norm1.gamma")


def _levels(tree: Tree, prefix: str) -> list[tuple[str, int]]:
    """Each level, and the width that the next begins with."""
    levels = list(tree.children(prefix))
    widths = [tree.inputs(f"{level}.block.0.conv1") for level in levels]
    return list(zip(levels, [*widths[1:], widths[-1]], strict=True))


def _upsample(net: Builder, layer: str, x: int, channels: int) -> int:
    time_factor = net.tree.outputs(layer) // (4 * channels)
    repeat = net.tree.outputs(layer) // net.channels(x)
    maps = phase_major(time_factor, 2, channels)
    skip = phase_major(time_factor, 2, channels, repeat)
    if time_factor == 2:
        # Frame 0 reads its channels as (row, column, twice the width), and keeps the first width.
        maps += phase_major(1, 2, 2 * channels)
        skip += phase_major(1, 2, channels, repeat // 2)
    added = Skip(x, maps=skip, time_factor=time_factor)
    return net.conv(x, layer, shuffle=DepthToSpace(time_factor, 2, maps), skip=added)


def decode(tree: Tree) -> Network:
    tree.expect("decoder", "refiner_vae", True)
    channels = tree.inputs("decoder.conv_in")
    net = Builder(tree, Input(channels), "replicate", "replicate")
    repeated = ChannelMap(repeat=tree.outputs("decoder.conv_in") // channels)
    x = net.conv(0, "decoder.conv_in", skip=Skip(0, maps=((repeated,),)))
    x = blocks.kl_middle(net, "decoder.mid", x, blocks.rms_norm, whole_clip=True)
    for level, width in _levels(tree, "decoder.up"):
        for name in tree.children(f"{level}.block"):
            x = blocks.kl_block(net, name, x, blocks.rms_norm)
        if tree.has(f"{level}.upsample"):
            x = _upsample(net, f"{level}.upsample.conv", x, width)
    x = net.conv(x, "decoder.conv_out", norm=blocks.rms_norm(net, "decoder.norm_out", x))
    return Network(net.finish(x, ("decoder.",)), (channels, 2, 2, 2))


def encode(tree: Tree) -> Network:
    tree.expect("encoder", "refiner_vae", True)
    tree.expect("encoder", "ffactor_temporal", 4)
    tree.expect("regularization", "sample", False)
    net = Builder(tree, Input(tree.inputs("encoder.conv_in")), "replicate", "replicate")
    x = net.conv(0, "encoder.conv_in")
    for level, width in _levels(tree, "encoder.down"):
        for name in tree.children(f"{level}.block"):
            x = blocks.kl_block(net, name, x, blocks.rms_norm)
        if tree.has(layer := f"{level}.downsample.conv"):
            time_factor = width // (4 * tree.outputs(layer))
            deep = net.pool(net.conv(x, layer), time_factor, 2, channel_major=False)
            x = net.pool(x, time_factor, 2, onto=deep, channel_major=False, history=None)
    x = blocks.kl_middle(net, "encoder.mid", x, blocks.rms_norm, whole_clip=True)
    mean = net.mean(x, "encoder.conv_out", norm=blocks.rms_norm(net, "encoder.norm_out", x))
    x = net.pool(x, 1, 1, onto=mean, groups=tree.outputs("encoder.conv_out"))
    return Network(
        net.finish(x, ("encoder.",)), (net.channels(0), 5, 32, 32), adapters.whole_latents(4)
    )
