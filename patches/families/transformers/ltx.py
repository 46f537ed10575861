"""LTX 2.5's diffusion decoder: levels of neighbourhood attention, the last of which denoises.

It takes one step, at a constant timestep, so the timestep only gives each norm a gain and a shift.
The last level's context is a linear function of the level before, and is never stored.
"""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ....engine.tokens import (
    Attention,
    Embed,
    FeedForward,
    Head,
    HeadNorm,
    Level,
    Lift,
    Linear,
    Norm,
    Rotation,
    Stage,
    WindowedProgram,
)
from ....kernels_native.window import HEAD_CHANNELS
from ..reader import Network, Parameters, Tree, Unrecognised, WeightAndBias
from .builder import TokenBuilder, composed, unnormalised

_NOISE_SEED = 0
_TIME_LAYERS = ("decoder.t_embedder.mlp.0", "decoder.t_embedder.mlp.2", "decoder.shared_adaln.proj")
# The rows of a block's table that hold each norm's scale. Its shift is in the next.
_SCALE_ROWS = (0, 3)


def decode(tree: Tree) -> Network:
    net = TokenBuilder(tree)
    net.module("decoder", "NADiffusionDecoder")
    tree.expect("decoder", "model_output_type", "x0")
    if (steps := len(tree.tensor("decoder", "default_inference_timesteps")())) != 1:
        raise Unrecognised(f"its decoder takes {steps} denoising steps, and Halo runs only one")

    first = net.linear("decoder.conv_in")
    start: Stage = Embed(first)
    levels, rate, side = [], 1, 1
    for index, up in enumerate(net.blocks("decoder.upsamples", "LinearPixelShuffleUpsample")):
        blocks = net.blocks(f"decoder.det_stages.{index}", "NABlock")
        levels.append(
            Level(rate, side, (start, *(s for name in blocks for s in _block(net, name))))
        )
        rate, side, columns = stride = tree.setting(up, "stride")
        if side != columns or rate > 2:
            raise Unrecognised(f"{up} has the stride {stride}")
        lift, cells = net.linear(f"{up}.proj"), rate * side * side
        start = Lift(lift._replace(layer=net.derive(up, partial(_by_cell, lift.layer, cells))))
    tree.expect("decoder", "temporal_upscale", rate * math.prod(level.rate for level in levels))

    patch, channels = (tree.setting("decoder", name) for name in ("patch_size", "out_channels"))
    noise, picture = net.linear("decoder.conv_in_x_t"), net.linear("decoder.conv_out")
    noise = noise._replace(layer=net.derive("noise", partial(_reads_patches, noise.layer, patch)))
    stages: list[Stage] = [Embed(noise, _NOISE_SEED)]
    timestep = _timestep(net)
    for name in net.blocks("decoder.diff_blocks", "DiffusionNABlock"):
        context = net.linear(f"{name}.context_proj")
        layer = net.derive(context.layer, partial(_context, context.layer, lift.layer, cells))
        stages += (
            Lift(Linear(layer, lift.inputs, cells * context.outputs), adds=True),
            *_block(net, name, timestep),
        )
    levels.append(Level(rate, side, tuple(stages)))

    layer = net.derive("picture", partial(_writes_patches, picture.layer, patch))
    head = Head(net.norm("decoder.norm_out"), picture._replace(layer=layer), channels, patch)
    net.finish("decoder.")
    repeats = tree.setting("decoder", "trailing_pad_latent_frames")
    program = WindowedProgram(first.inputs, tuple(levels), repeats, head)
    statistics = (tree.tensor("per_channel_statistics", f"{n}-of-means") for n in ("mean", "std"))
    # Large enough for windows to move along every axis, and for noise to be drawn in parts.
    probe = (first.inputs, 3, 4, 8)
    return Network(program, probe, prepare=unnormalised(*statistics), derived=net.derived)


def _block(net: TokenBuilder, name: str, timestep: str = "") -> tuple[Attention, FeedForward]:
    tree, norms = net.tree, []
    for n, row in enumerate(_SCALE_ROWS):
        norm = net.norm(net.module(f"{name}.norm{n + 1}", "RMSNorm"))
        if timestep:
            table = net.parameter(f"{name}.scale_shift_table")
            modulated = partial(_modulated, norm.layer, timestep, table, row)
            norm = Norm(norm.kind, norm.eps, net.derive(norm.layer, modulated))
        norms.append(norm)

    inner = net.module(f"{name}.attn", "NeighborhoodAttention3D")
    qkv, out = net.linear(f"{inner}.qkv"), net.linear(f"{inner}.proj")
    heads = out.inputs // HEAD_CHANNELS
    gains = [net.norm(net.module(f"{inner}.{which}_norm", "RMSNorm")).layer for which in "qk"]
    tree.expect(inner, "head_dim", HEAD_CHANNELS)
    tree.expect(inner, "num_heads", heads)
    tree.expect(inner, "scale", HEAD_CHANNELS**-0.5)
    base = float(tree.setting(inner, "rope_base"))
    time, rows, columns = (
        net.derive(f"{count} values from {base}", partial(_frequencies, count, base))
        for count in tree.setting(inner, "rope_split")
    )
    rotation, window = (
        Rotation("adjacent", (time, rows, columns)),
        tree.setting(inner, "kernel_size"),
    )
    head_norm = HeadNorm(1e-6, tuple(gains))
    attention = Attention(
        norms[0], qkv, heads, False, head_norm, rotation, out, window=tuple(window)
    )

    inner = net.module(f"{name}.mlp", "SwiGLU")
    gate, up, down = (net.linear(f"{inner}.w_{part}") for part in ("gate", "up", "down"))
    return attention, FeedForward(norms[1], (gate, up), "swiglu", down)


def _timestep(net: TokenBuilder) -> str:
    """A layer whose weight is added to each block's table."""
    tree = net.tree
    net.module("decoder.t_embedder", "TimestepEmbedder")
    net.module("decoder.t_embedder.mlp.1", "SiLU")
    net.module("decoder.shared_adaln", "AdaLNZero")
    first, *_ = map(net.linear, _TIME_LAYERS)
    pairs = first.inputs // 2
    multiplier = float(tree.setting("decoder", "timestep_scale_multiplier"))
    timesteps = tree.tensor("decoder", "default_inference_timesteps")

    def embedding(parameters: Parameters) -> WeightAndBias:
        time = multiplier * timesteps().to(parameters.device).float()
        angles = time * 1e4 ** (torch.arange(pairs, device=time.device) / -pairs)
        x = torch.cat((angles.cos(), angles.sin()))
        for index, name in enumerate(_TIME_LAYERS):
            with parameters.layer(name) as (weight, bias):
                x = F.linear(F.silu(x) if index else x, weight.float())
                x = x if bias is None else x + bias
        return x, None

    return net.derive("timestep", embedding)


def _modulated(
    norm: str, timestep: str, table: str, row: int, parameters: Parameters
) -> WeightAndBias:
    rows = parameters.plain(table)
    with parameters.layer(timestep) as (embedding, _), parameters.layer(norm) as (gain, _):
        scale, shift = (rows + embedding.view_as(rows))[row : row + 2]
        return gain * (1 + scale), shift


def _frequencies(count: int, base: float, parameters: Parameters) -> WeightAndBias:
    exponents = torch.arange(0, count, 2, dtype=torch.float64, device=parameters.device) / -count
    return (base**exponents).float(), None


def _by_cell(layer: str, cells: int, parameters: Parameters) -> WeightAndBias:
    """From outputs ordered (channel, cell) to (cell, channel)."""

    def reordered(values: Tensor) -> Tensor:
        return values.unflatten(0, (-1, cells)).transpose(0, 1).flatten(0, 1).clone()

    with parameters.layer(layer) as (weight, bias):
        return reordered(weight), None if bias is None else reordered(bias)


def _context(projection: str, lift: str, cells: int, parameters: Parameters) -> WeightAndBias:
    weight, bias = _by_cell(lift, cells, parameters)
    inner = weight.unflatten(0, (cells, -1)), None if bias is None else bias.view(cells, -1)
    with parameters.layer(projection) as outer:
        weight, bias = composed(outer, inner)
    return weight.flatten(0, 1), bias.flatten()


def _rows_first(values: Tensor, patch: int) -> Tensor:
    """A patch's values are stored as (channel, column, row)."""
    return values.unflatten(0, (-1, patch, patch)).transpose(1, 2).flatten(0, 2).clone()


def _reads_patches(layer: str, patch: int, parameters: Parameters) -> WeightAndBias:
    with parameters.layer(layer) as (weight, bias):
        return _rows_first(weight.T, patch).T.contiguous(), None if bias is None else bias.clone()


def _writes_patches(layer: str, patch: int, parameters: Parameters) -> WeightAndBias:
    with parameters.layer(layer) as (weight, bias):
        return _rows_first(weight, patch), None if bias is None else _rows_first(bias, patch)
