"""HunyuanVideo's VAE: the image VAE in 3-D, with GroupNorm across each of the host's chunks."""

from __future__ import annotations

from ...engine.ir import WHOLE_CLIP, Input, Span
from . import adapters, kl
from .builder import Builder
from .reader import Network, Tree

NAME = "HunyuanVideo"

_RATE = 4
# The host's chunks, in latent frames.
_CHUNK = 2


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.conv_in.conv.weight") and kl.has_levels_from_the_top(tree)


def has_encoder(tree: Tree) -> bool:
    return tree.rank("encoder.conv_in.conv") == 5 and tree.has("encoder.mid.block_1.norm1.weight")


def _builder(tree: Tree, first: Input) -> Builder:
    return Builder(tree, first, "replicate", "replicate")


def decode(tree: Tree) -> Network:
    tree.expect("decoder", "carried", True)
    net, x = kl.start_decoder(tree, lambda first: _builder(tree, first))
    net.span = WHOLE_CLIP
    x = kl.middle(net, "decoder.mid", x, whole_clip=True)
    net.span = Span(_CHUNK, first=_CHUNK)
    for height, level in reversed(list(enumerate(tree.children("decoder.up")))):
        for name in kl.blocks(tree, level):
            x = kl.block(net, name, x)
        if tree.has(f"{level}.upsample"):
            frames = 2 if 2**height <= _RATE else 1
            x = net.conv(net.upsample(x, frames), f"{level}.upsample.conv")
            net.span = Span(frames * net.span.length, frames * (net.span.first - 1) + 1)
    program = kl.finish_decoder(net, x)
    return Network(program, (program.input.channels, _CHUNK + 1, 4, 4))


def encode(tree: Tree) -> Network:
    tree.expect("encoder", "carried", True)
    tree.expect("encoder", "time_compress", _RATE)
    net = _builder(tree, Input(tree.inputs("encoder.conv_in")))
    net.span = Span(_CHUNK * _RATE, first=1)
    x = net.conv(0, "encoder.conv_in")
    for level in tree.children("encoder.down"):
        for name in kl.blocks(tree, level):
            x = kl.block(net, name, x)
        if tree.has(layer := f"{level}.downsample.conv"):
            frames = tree.setting(tree.unwrapped(layer), "stride")[0]
            # The host carries two frames into a stride of two, so its windows lag by one.
            x = net.conv(x, layer, stride=(frames, 2), ahead=1 - frames)
            net.span = Span(net.span.length // frames, first=1)
    net.span = WHOLE_CLIP
    program = kl.finish_encoder(net, kl.middle(net, "encoder.mid", x, whole_clip=True))
    probe = (program.input.channels, 1 + (_CHUNK + 1) * _RATE, 16, 16)
    return Network(program, probe, adapters.whole_latents(_RATE))
