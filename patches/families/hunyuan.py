"""HunyuanVideo's VAE: the image VAE in 3-D, with GroupNorm across each of ComfyUI's chunks."""

from __future__ import annotations

from ...engine.ir import WHOLE_CLIP, Input, Span
from . import adapters, blocks
from .builder import Builder
from .reader import Network, Tree

NAME = "HunyuanVideo"

_RATE = 4
# ComfyUI's chunks, in latent frames.
_CHUNK = 2


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.conv_in.conv.weight") and blocks.has_levels_from_the_top(tree)


def has_encoder(tree: Tree) -> bool:
    return tree.rank("encoder.conv_in.conv") == 5 and tree.has("encoder.mid.block_1.norm1.weight")


def _builder(tree: Tree, first: Input) -> Builder:
    return Builder(tree, first, "replicate", "replicate")


def decode(tree: Tree) -> Network:
    tree.expect("decoder", "carried", True)
    net, x = blocks.start_kl_decoder(tree, lambda first: _builder(tree, first))
    net.span = WHOLE_CLIP
    x = blocks.kl_middle(net, "decoder.mid", x, whole_clip=True)
    net.span = Span(_CHUNK, first=_CHUNK)
    for height, level in reversed(list(enumerate(tree.children("decoder.up")))):
        for name in blocks.level_blocks(tree, level):
            x = blocks.kl_block(net, name, x)
        if tree.has(f"{level}.upsample"):
            time_factor = 2 if 2**height <= _RATE else 1
            x = net.conv(net.upsample(x, time_factor), f"{level}.upsample.conv")
            net.span = Span(time_factor * net.span.length, time_factor * (net.span.first - 1) + 1)
    program = blocks.finish_kl_decoder(net, x)
    return Network(program, (program.input.channels, _CHUNK + 1, 4, 4))


def encode(tree: Tree) -> Network:
    tree.expect("encoder", "carried", True)
    tree.expect("encoder", "time_compress", _RATE)
    net = _builder(tree, Input(tree.inputs("encoder.conv_in")))
    net.span = Span(_CHUNK * _RATE, first=1)
    x = net.conv(0, "encoder.conv_in")
    for level in tree.children("encoder.down"):
        for name in blocks.level_blocks(tree, level):
            x = blocks.kl_block(net, name, x)
        if tree.has(layer := f"{level}.downsample.conv"):
            time_factor = tree.setting(tree.unwrapped(layer), "stride")[0]
            # ComfyUI carries two frames into a stride of two, so its windows lag by one.
            x = net.conv(x, layer, stride=(time_factor, 2), ahead=1 - time_factor)
            net.span = Span(net.span.length // time_factor, first=1)
    net.span = WHOLE_CLIP
    program = blocks.finish_kl_encoder(
        net, blocks.kl_middle(net, "encoder.mid", x, whole_clip=True)
    )
    probe = (program.input.channels, 1 + (_CHUNK + 1) * _RATE, 16, 16)
    return Network(program, probe, adapters.whole_latents(_RATE))
