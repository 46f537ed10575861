"""Residual blocks and other parts that families share: Wan's, and the KL image autoencoder's."""

from __future__ import annotations

from collections.abc import Callable

from ...engine.ir import Input, Norm, Program
from ...kernels_native.norm import NormShape
from .builder import Builder
from .reader import Tree, Unrecognised

#: (builder, layer, source, whether SiLU follows)
MakeNorm = Callable[[Builder, str, int, bool], Norm]


def rms_norm(net: Builder, layer: str, x: int, silu: bool = True) -> Norm:
    # x / max(length, 1e-12) * sqrt(channels)
    net.tree.expect(layer, "scale", net.channels(x) ** 0.5)
    shape = NormShape("rms", silu, floor=1e-12 * net.channels(x) ** -0.5)
    return net.norm(layer, x, shape, gain="gamma")


def wan_block(net: Builder, name: str, x: int) -> int:
    skip = net.conv(x, f"{name}.shortcut") if net.tree.has(f"{name}.shortcut") else x
    x = net.conv(x, f"{name}.residual.2", norm=rms_norm(net, f"{name}.residual.0", x))
    return net.conv(
        x, f"{name}.residual.6", norm=rms_norm(net, f"{name}.residual.3", x), residual=skip
    )


def wan_middle(net: Builder, name: str, x: int) -> int:
    x = wan_block(net, f"{name}.0", x)
    norm = rms_norm(net, f"{name}.1.norm", x, silu=False)
    x = net.attention(x, norm, (f"{name}.1.to_qkv",), f"{name}.1.proj")
    return wan_block(net, f"{name}.2", x)


def has_levels_from_the_top(tree: Tree) -> bool:
    """Hunyuan's later VAEs use the same names, but number their decoder's levels the other way."""
    return tree.has("decoder.up.1.upsample") and not tree.has("decoder.up.0.upsample")


def kl_block(net: Builder, name: str, x: int, norm: MakeNorm = Builder.group_norm) -> int:
    net.ignore(f"{name}.temb_proj")
    skip = net.conv(x, f"{name}.nin_shortcut") if net.tree.has(f"{name}.nin_shortcut") else x
    x = net.conv(x, f"{name}.conv1", norm=norm(net, f"{name}.norm1", x, True))
    return net.conv(x, f"{name}.conv2", norm=norm(net, f"{name}.norm2", x, True), residual=skip)


def kl_middle(
    net: Builder, name: str, x: int, norm: MakeNorm = Builder.group_norm, whole_clip: bool = False
) -> int:
    x = kl_block(net, f"{name}.block_1", x, norm)
    attention = f"{name}.attn_1"
    layers = tuple(f"{attention}.{part}" for part in "qkv"), f"{attention}.proj_out"
    x = net.attention(x, norm(net, f"{attention}.norm", x, False), *layers, whole_clip)
    return kl_block(net, f"{name}.block_2", x, norm)


def level_blocks(tree: Tree, level: str) -> list[str]:
    """ComfyUI counts a level's blocks by a setting, and a decoder has one more."""
    network, _, _ = level.partition(".")
    count = len(tree.modules[f"{level}.block"]._modules)
    tree.expect(network, "num_res_blocks", count - (network == "decoder"))
    return list(tree.children(f"{level}.block"))


def start_kl_decoder(tree: Tree, net_for: Callable[[Input], Builder]) -> tuple[Builder, int]:
    if getattr(tree.setting("", "decoder"), "tanh_out", False):
        raise Unrecognised("its decoder ends in tanh")
    layers = ["post_quant_conv"] * tree.has("post_quant_conv") + ["decoder.conv_in"]
    net, x = net_for(Input(tree.inputs(layers[0]))), 0
    for layer in layers:
        x = net.conv(x, layer)
    return net, x


def finish_kl_decoder(net: Builder, x: int) -> Program:
    x = net.conv(x, "decoder.conv_out", norm=net.group_norm("decoder.norm_out", x))
    return net.finish(x, ("decoder.", "post_quant_conv."))


def finish_kl_encoder(net: Builder, x: int) -> Program:
    if getattr(net.tree.setting("", "regularization"), "sample", True):
        raise Unrecognised("its encoder does not return the mean")
    norm = net.group_norm("encoder.norm_out", x)
    if net.tree.has("quant_conv"):
        x = net.mean(net.conv(x, "encoder.conv_out", norm=norm), "quant_conv")
    else:
        x = net.mean(x, "encoder.conv_out", norm=norm)
    return net.finish(x, ("encoder.", "quant_conv."))
