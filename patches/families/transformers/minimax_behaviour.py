"""Finds out how the running ComfyUI blends H3's tiles, decodes a still, and scales its result.

Its versions differ in all three under the same names. So its own ``decode`` is run on the CPU, in a
miniature of the model whose network is a formula.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ....engine.ir import Size
from ....engine.tokens import Mosaic, Tiles
from ..reader import Unrecognised

_SIDE, _OVERLAP, _PATCH, _CHANNELS = 8, 2, 2, 3
# Three rows of tiles, which all overlap in one place, and two columns.
_HEIGHT, _WIDTH = 15, 9
_FRAME_MARK = 1 / 256


class _Formula(nn.Module):
    out_channels = _CHANNELS

    def __init__(self, decode: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = decode


def observe(model: nn.Module, tiles: Tiles) -> tuple[Tiles, bool]:
    """The tiles with what their settings leave open, and whether the result spans -1 to 1."""
    copies = []

    def numbered_frames(latent: Tensor) -> Tensor:
        copies.append(latent.shape[2])
        marks = _FRAME_MARK * torch.arange(1, 1 + latent.shape[2] * tiles.rate)
        return marks.view(-1, 1, 1) + 0 * _enlarged(latent, tiles.rate)

    def patterned(latent: Tensor) -> Tensor:
        values = _enlarged(latent, tiles.rate)
        within_a_tile = torch.arange(values[0].numel()).view(values[0].shape)
        return 0.5 + 0.4 * (values + within_a_tile % 7).sin()

    with torch.no_grad(), torch.device("cpu"):
        mark = _stock(model, numbered_frames, torch.zeros(1, _CHANNELS, 1, 1, 1)).mean().item()
        is_signed = mark < 0
        frame = round((mark + is_signed) / (1 + is_signed) / _FRAME_MARK) - 1
        tiles = tiles._replace(still_copies=copies[0], still_frame=frame)

        size = Size(tiles.stride + tiles.lookahead + 2, _HEIGHT, _WIDTH)
        latent = torch.randn(1, _CHANNELS, *size, generator=torch.Generator().manual_seed(0))
        theirs = (_stock(model, patterned, latent)[0].movedim(0, -1) + is_signed) / (1 + is_signed)
        for from_raw in (True, False):
            small = tiles._replace(side=_SIDE, overlap=_OVERLAP, patch=_PATCH)
            ours = _blended(small._replace(fades_from_raw=from_raw), patterned, latent)
            if ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=0, atol=1e-4):
                return tiles._replace(fades_from_raw=from_raw), is_signed
    raise Unrecognised("it blends its tiles or chunks in a way that Halo does not know")


def _enlarged(latent: Tensor, rate: int) -> Tensor:
    return nn.functional.interpolate(latent, scale_factor=(rate, _PATCH, _PATCH))


def _stock(model: nn.Module, network: Callable[[Tensor], Tensor], latent: Tensor) -> Tensor:
    small: Any = copy.copy(model)
    small._modules = {"post_quant_conv": nn.Identity(), "decoder": _Formula(network)}
    zeros, ones = torch.zeros(1, _CHANNELS, 1, 1, 1), torch.ones(1, _CHANNELS, 1, 1, 1)
    small._buffers = {}
    vars(small).update(latents_mean=zeros, latents_std=ones, pixel_mean=zeros, pixel_std=ones)
    vars(small).update(tile_size=_SIDE * _PATCH, tile_overlap_min=_OVERLAP * _PATCH)
    vars(small).update(vae_ratio=_PATCH, tiling=True)
    # A method that a pack has put back on the instance is bound to the real model.
    for name in [name for name, value in vars(small).items() if hasattr(value, "__self__")]:
        del vars(small)[name]
    try:
        return small.decode(latent).to("cpu", torch.float32)
    except Exception as error:  # a later version may count on more of the model
        raise Unrecognised(f"Halo could not find out how it blends its tiles ({error})") from None


def _blended(tiles: Tiles, network: Callable[[Tensor], Tensor], latent: Tensor) -> Tensor:
    cut, clip, parts = tiles.cut(Size(*latent.shape[2:])), latent[0].movedim(0, -1), []
    mosaic = Mosaic(cut, torch.empty(*cut.canvas, _CHANNELS))
    for place in cut.places():
        frames = cut.frames_of(place.chunk)
        cells = cut.cells(place, clip[frames.start : frames.stop])
        if finished := mosaic.add(place, network(cells.movedim(-1, 0)[None])[0].movedim(0, -1)):
            parts.append(finished[1].clone())
    return torch.cat(parts)
