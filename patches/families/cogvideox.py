"""CogVideoX's VAE: GroupNorm across ComfyUI's chunks, which the latent modulates when decoding."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ...engine.ir import WHOLE_CLIP, Input, Norm, Span
from ...kernels_native.norm import NormShape
from .builder import TRAILING, Builder
from .reader import Network, Tree, Unrecognised

NAME = "CogVideoX"

# The first so many levels also resample time.
_LEVELS_IN_TIME = 2
# ComfyUI's chunks, in video frames.
_DECODE_CHUNK, _ENCODE_CHUNK = 4, 8

#: From a norm's name and its source, to what the convolution after it reads, and through what.
_Normed = Callable[[str, int], tuple[int, Norm]]


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.mid_block.resnets.0.norm1.norm_layer.weight")


def has_encoder(tree: Tree) -> bool:
    return tree.has("encoder.down_blocks.0.resnets.0.conv1.conv") and tree.has("encoder.norm_out")


def _with_single_first_frame(rate: int) -> Callable[[Tensor], Tensor]:
    def preprocess(x: Tensor) -> Tensor:
        if x.dim() == 5 and (x.shape[2] - 1) % rate:
            raise Unrecognised(
                f"{x.shape[2]} frames are not {rate}n + 1, and CogVideoX then pairs its first frame"
            )
        return x

    return preprocess


def _conv(net: Builder, layer: str, normed: tuple[int, Norm], residual: int | None = None) -> int:
    """ComfyUI keeps no history from a first chunk of one frame, which only an encode has."""
    source, norm = normed
    return net.conv(source, layer, norm=norm, residual=residual, restart=norm.span)


def _blocks(net: Builder, level: str, x: int, normed: _Normed) -> int:
    for name in net.tree.children(f"{level}.resnets"):
        skip = net.conv(x, f"{name}.conv_shortcut") if net.tree.has(f"{name}.conv_shortcut") else x
        x = _conv(net, f"{name}.conv1", normed(f"{name}.norm1", x))
        x = _conv(net, f"{name}.conv2", normed(f"{name}.norm2", x), skip)
    return x


def decode(tree: Tree) -> Network:
    tree.expect("", "temporal_compression_ratio", 2**_LEVELS_IN_TIME)
    net = Builder(tree, Input(tree.inputs("decoder.conv_in")), "replicate")
    frames = side = 1

    def normed(name: str, x: int) -> tuple[int, Norm]:
        # ComfyUI resizes the latent and then projects it; the two commute.
        by = net.conv(0, f"{name}.conv_y", f"{name}.conv_b")
        x = net.modulate(x, net.group_norm(f"{name}.norm_layer", x, silu=False), by, frames, side)
        return x, Norm(NormShape("none", silu=True))

    net.span = WHOLE_CLIP
    x = _blocks(net, "decoder.mid_block", net.conv(0, "decoder.conv_in"), normed)
    for index, level in enumerate(tree.children("decoder.up_blocks")):
        in_time = index < _LEVELS_IN_TIME
        net.span = WHOLE_CLIP if in_time else Span(_DECODE_CHUNK, first=_DECODE_CHUNK)
        x = _blocks(net, level, x, normed)
        for name in tree.children(f"{level}.upsamplers"):
            tree.expect(name, "compress_time", in_time)
            x = net.conv(net.upsample(x, 1 + in_time), f"{name}.conv")
            frames, side = frames * (1 + in_time), side * 2
    x = _conv(net, "decoder.conv_out", normed("decoder.norm_out", x))
    probe = (net.channels(0), 3, 2, 2)
    return Network(net.finish(x, ("decoder.",)), probe, _with_single_first_frame(2))


def encode(tree: Tree) -> Network:
    tree.expect("", "num_sample_frames_batch_size", _ENCODE_CHUNK)
    net = Builder(tree, Input(tree.inputs("encoder.conv_in")), "replicate")

    def normed(name: str, x: int) -> tuple[int, Norm]:
        return x, net.group_norm(name, x)

    net.span = Span(_ENCODE_CHUNK)
    x = net.conv(0, "encoder.conv_in", restart=net.span)
    for index, level in enumerate(tree.children("encoder.down_blocks")):
        x = _blocks(net, level, x, normed)
        for name in tree.children(f"{level}.downsamplers"):
            tree.expect(name, "compress_time", index < _LEVELS_IN_TIME)
            if index < _LEVELS_IN_TIME:
                x = net.pool(x, 2, 1, groups=net.channels(x))
                net.span = Span(net.span.length // 2)
            x = net.conv(x, f"{name}.conv", stride=(1, 2), padding=TRAILING)
    x = _blocks(net, "encoder.mid_block", x, normed)
    norm = net.group_norm("encoder.norm_out", x)
    x = net.mean(x, "encoder.conv_out", norm=norm, restart=net.span)
    probe = (net.channels(0), 1 + 2 * _ENCODE_CHUNK, 16, 16)
    return Network(
        net.finish(x, ("encoder.",)), probe, _with_single_first_frame(2**_LEVELS_IN_TIME)
    )
