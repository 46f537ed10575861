"""Footage into a latent, without the clip being in RAM."""

import itertools
from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.execute import read_ahead
from ..vae import encode_stream
from .footage import Footage
from .grid import cropped_for, is_from, padded_length, takes_stills
from .sound import Warn

#: SeedVR2's sides are multiples of this.
SEEDVR2_SIDE = 16
_BATCH_BYTES = 512 << 20


def sized_for(
    vae: Any, footage: Footage, width: int, height: int, scale_by: float, method: str, warn: Warn
) -> Footage:
    """The footage at the size that was asked for, less what the VAE crops."""
    vae.throw_exception_if_invalid()
    asked = footage.resized(width, height, scale_by, method)
    kept, size = cropped_for(vae, asked), f"{asked.width}x{asked.height}"
    if not kept.width or not kept.height:
        raise ValueError(
            f"The frames are {size}, and this VAE needs sides of at least "
            f"{vae.spacial_compression_encode()}. Raise scale_by, width or height."
        )
    if asked is not footage and kept is not asked:
        warn(
            f"This VAE cannot take {size}, so the frames were cropped to {kept.width}x"
            f"{kept.height}. Its sides are multiples of {vae.spacial_compression_encode()}."
        )
    elif width % 2 or height % 2:
        warn(
            f"A video file cannot be {size}, since its sides are even. Halo Decode to Video "
            f"crops it to {kept.width // 2 * 2}x{kept.height // 2 * 2}."
        )
    return kept


def encode_from_video(vae: Any, footage: Footage, warn: Warn) -> Tensor:
    """What VAE Encode makes of the frames, with the last repeated up to a length that it takes.

    For SeedVR2's VAE the sides are padded too, as in Pre-Process SeedVR2 Input.
    """
    vae.throw_exception_if_invalid()
    if takes_stills(vae):
        return _frame_by_frame(vae, footage)
    is_seedvr2 = is_from(vae, "seedvr")
    side, length = SEEDVR2_SIDE if is_seedvr2 else 1, padded_length(vae, footage.count)
    below, right = -footage.height % side, -footage.width % side

    def padded() -> Generator[Tensor, None, None]:
        with closing(footage.frames(False)) as frames:
            for frame in frames:
                last = F.pad(frame, (0, 0, 0, right, 0, below)).clamp(0, 1) if is_seedvr2 else frame
                yield last
        yield from itertools.repeat(last, length - footage.count)

    shape = length, footage.height + below, footage.width + right, 3
    return encode_stream(vae, shape, padded, warn)


def _frame_by_frame(vae: Any, footage: Footage) -> Tensor:
    """An image VAE takes the frames as a batch, so any of them can be encoded apart."""
    size, latents = max(_BATCH_BYTES // (footage.height * footage.width * 12), 1), []
    with closing(read_ahead(footage.frames(False))) as frames:
        while batch := list(itertools.islice(frames, size)):
            latents.append(vae.encode(torch.stack(batch)))
    return torch.cat(latents)
