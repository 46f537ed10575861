"""Mochi's decoder: GroupNorm over each frame, and linear layers that expand into space and time."""

from __future__ import annotations

from ...engine.ir import DepthToSpace, Input
from ...kernels_native.norm import NormShape
from .builder import Builder, channel_major
from .reader import Network, Tree, Unrecognised

NAME = "Mochi"


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.blocks.1.blocks.0.stack.5.weight")


def has_encoder(tree: Tree) -> bool:
    return tree.has("encoder.layers.1.stack.5.weight")


def encode(tree: Tree) -> Network:
    raise Unrecognised("its encoder attends across time in most blocks")


def _block(net: Builder, name: str, x: int) -> int:
    inner = net.conv(x, f"{name}.stack.2", norm=net.group_norm(f"{name}.stack.0", x))
    norm = net.group_norm(f"{name}.stack.3", inner)
    return net.conv(inner, f"{name}.stack.5", norm=norm, residual=x)


def decode(tree: Tree) -> Network:
    net = Builder(tree, Input(tree.inputs("decoder.blocks.0.0")), "replicate", "replicate")
    tree.expect("decoder", "output_nonlinearity", "silu")
    x = 0
    for level in tree.children("decoder.blocks"):
        expands = tree.has(f"{level}.proj")
        for name in tree.children(f"{level}.blocks" if expands else level):
            x = _block(net, name, x) if tree.has(f"{name}.stack") else net.conv(x, name)
        if expands:
            time_factor = tree.setting(level, "temporal_expansion")
            if (side := tree.setting(level, "spatial_expansion")) > 2:
                raise Unrecognised(f"{level} expands space by {side}")
            maps = channel_major(time_factor, side)
            x = net.conv(x, f"{level}.proj", shuffle=DepthToSpace(time_factor, side, maps))
    x = net.conv(x, "decoder.output_proj", norm=net.norm(None, x, NormShape("none", silu=True)))
    return Network(net.finish(x, ("decoder.",)), (net.channels(0), 2, 2, 2))
