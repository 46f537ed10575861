"""Footage into a latent, without the clip being in RAM."""

import itertools
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.execute import read_ahead
from ..vae import encode_stream
from .footage import Footage
from .sound import Warn

#: SeedVR2's sides are multiples of this, and its lengths are one more than a multiple of that.
SEEDVR2_SIDE, SEEDVR2_FRAMES = 16, 4
_BATCH_BYTES = 512 << 20


def encode_from_video(vae: Any, footage: Footage, warn: Warn) -> Tensor:
    """What VAE Encode makes of the frames, after Pre-Process SeedVR2 Input for that VAE."""
    vae.throw_exception_if_invalid()
    shape = footage.count, footage.height, footage.width, 3
    if getattr(vae, "latent_dim", 3) == 2 or getattr(vae, "not_video", False):
        return _frame_by_frame(vae, footage)
    if not vae.first_stage_model.__class__.__module__.startswith("comfy.ldm.seedvr."):
        return encode_stream(vae, shape, partial(footage.frames, False), warn)

    more = -(footage.count - 1) % SEEDVR2_FRAMES
    below, right = -footage.height % SEEDVR2_SIDE, -footage.width % SEEDVR2_SIDE

    def padded() -> Generator[Tensor, None, None]:
        with closing(footage.frames(False)) as frames:
            for frame in frames:
                yield (last := F.pad(frame, (0, 0, 0, right, 0, below)).clamp(0, 1))
        yield from itertools.repeat(last, more)

    shape = footage.count + more, footage.height + below, footage.width + right, 3
    return encode_stream(vae, shape, padded, warn)


def _frame_by_frame(vae: Any, footage: Footage) -> Tensor:
    """An image VAE takes the frames as a batch, so any of them can be encoded apart."""
    size, latents = max(_BATCH_BYTES // (footage.height * footage.width * 12), 1), []
    with closing(read_ahead(footage.frames(False))) as frames:
        while batch := list(itertools.islice(frames, size)):
            latents.append(vae.encode(torch.stack(batch)))
    return torch.cat(latents)
