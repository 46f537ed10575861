"""MiniMax H3's encoder. Its tiles define its result, so each tile is one clip of a batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...engine.ir import Input
from ...engine.tokens import tile_starts
from . import adapters, blocks
from .builder import TRAILING, Builder
from .reader import Network, Parameters, Tree, Unrecognised, WeightAndBias
from .transformers import minimax as transformer

NAME = "MiniMax H3"


def name(tree: Tree) -> str:
    return NAME


def has_decoder(tree: Tree) -> bool:
    return tree.has("decoder.register_tokens") and tree.has("decoder.x_embedder")


def has_encoder(tree: Tree) -> bool:
    return (
        tree.rank("encoder.conv_in") == 5
        and tree.has("encoder.down")
        and not tree.has("encoder.mid")
    )


def decode(tree: Tree) -> Network:
    return transformer.decode(tree)


def _standardise(statistics: list[Callable[[], Tensor]], parameters: Parameters) -> WeightAndBias:
    """From [-1, 1] to ImageNet's scale."""
    mean, deviation = (v().to(parameters.device).float().flatten() for v in statistics)
    return torch.diag(0.5 / deviation), (0.5 - mean) / deviation


def encode(tree: Tree) -> Network:
    if getattr(tree.modules.get("decoder"), "patch_size_t", None) == 1:
        raise Unrecognised("it is H3's image VAE, whose encoder does not return the mean")
    channels = tree.inputs("encoder.conv_in")
    net = Builder(tree, Input(channels), "zero", "reflect")
    pixels = partial(_standardise, [tree.tensor("", "pixel_mean"), tree.tensor("", "pixel_std")])
    x = net.conv(net.conv(0, net.derive("pixels", (channels, channels), pixels)), "encoder.conv_in")
    levels = [f"encoder.down.{index}" for index in tree.modules["encoder.down"]._modules]
    counts = tuple(len(tree.modules[f"{level}.block"]._modules) for level in levels)
    tree.expect("encoder", "num_res_blocks", counts)
    for level in levels:
        for name in tree.children(f"{level}.block"):
            # A pruned block keeps only its skip, which has parameters where the width changes.
            is_pruned = not tree.has(f"{name}.conv1")
            x = net.conv(x, f"{name}.nin_shortcut") if is_pruned else blocks.kl_block(net, name, x)
        if tree.has(layer := f"{level}.downsample.conv"):
            x = net.conv(x, layer, stride=tree.setting(layer, "stride")[:2], padding=TRAILING)
    x = net.conv(x, "encoder.conv_out", norm=net.group_norm("encoder.norm_out", x))
    program = net.finish(net.mean(x, "quant_conv"), ("encoder.", "quant_conv."))
    tiles = _Tiles(tree)
    probe = (channels, 2, 2 * tiles.ratio, tiles.size + tiles.ratio)
    return Network(program, probe, tiles.cut, tiles.join, derived=net.derived)


class _Tiles:
    def __init__(self, tree: Tree) -> None:
        setting = partial(tree.setting, "")
        self.size, self.overlap = setting("tile_size"), setting("tile_overlap_min")
        self.ratio, self.tiling = setting("vae_ratio"), setting("tiling")
        self.frames, self.dropped = setting("clip_length"), setting("token_drop")
        self.statistics = tree.tensor("", "latents_mean"), tree.tensor("", "latents_std")
        if self.size % self.ratio or self.overlap % self.ratio or not 0 < self.overlap < self.size:
            raise Unrecognised(f"its tiles of {self.size} pixels overlap by {self.overlap}")

    def along(self, length: int) -> list[slice]:
        if length <= self.size or not self.tiling:
            return [slice(0, length)]
        starts = tile_starts(
            *(pixels // self.ratio for pixels in (length, self.size, self.overlap))
        )
        return [slice(start * self.ratio, start * self.ratio + self.size) for start in starts]

    def cut(self, pixels: Tensor) -> Tensor:
        """The batch becomes (clip, run of frames, tile row, tile column)."""
        pixels = pixels.unsqueeze(2) if pixels.dim() == 4 else pixels
        if pixels.dim() != 5 or not pixels.numel():
            return pixels
        total, height, width = pixels.shape[2:]
        if height % self.ratio or width % self.ratio:
            raise Unrecognised(f"the clip is {width}x{height}, not a multiple of {self.ratio}")
        frames = 1 if total == 1 else self.frames
        tiles = [
            clip[start : start + frames, rows, columns]
            for clip in pixels.movedim(1, -1)
            for start in range(0, total, frames)
            for rows, columns in itertools.product(self.along(height), self.along(width))
        ]
        batch = pixels.new_empty((len(tiles), frames, *tiles[0].shape[1:]))
        for tile, place in zip(tiles, batch, strict=True):
            place[: len(tile)] = tile
            place[len(tile) :] = tile[-1]
        return batch.movedim(-1, 1)

    def join(self, batch: Tensor, given: Sequence[int]) -> Tensor:
        rows, columns = self.along(given[-2]), self.along(given[-1])
        # [tile row, tile column, clip, C, T, H, W]
        grid = batch.float().unflatten(0, (given[0], -1, len(rows), len(columns)))
        grid = grid.permute(2, 3, 0, 4, 1, 5, 6, 7).flatten(4, 5)
        latent = grid.new_empty((*grid.shape[2:5], *(side // self.ratio for side in given[-2:])))
        for (i, down), (j, across) in itertools.product(enumerate(rows), enumerate(columns)):
            tile = grid[i, j].clone()
            if i:
                self._fade(grid[i - 1, j], tile, rows[i - 1].stop - down.start, -2)
            if j:
                self._fade(grid[i, j - 1], tile, columns[j - 1].stop - across.start, -1)
            top, left = down.start // self.ratio, across.start // self.ratio
            latent[..., top : top + tile.shape[-2], left : left + tile.shape[-1]] = tile
        if batch.shape[2] > 1:
            latent = latent[:, :, : latent.shape[2] - self.dropped]
        mean, deviation = (adapters.per_channel(values(), latent) for values in self.statistics)
        return ((latent - mean) / deviation).to(batch.dtype)

    def _fade(self, before: Tensor, tile: Tensor, pixels: int, axis: int) -> None:
        """Fades in from a neighbour's own, unfaded values."""
        length = pixels // self.ratio
        share = 1 - torch.arange(length, device=tile.device) / length
        seam = tile.movedim(axis, -1)[..., :length]
        seam.lerp_(before.movedim(axis, -1)[..., -length:], share)
