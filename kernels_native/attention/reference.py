"""Attention with one wide head, in torch: the reference, and what runs where we have no kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def attend(frames: Sequence[Tensor], contexts: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for frame, context, out in zip(frames, contexts, outputs, strict=True):
        query = frame.flatten(0, 1)[None, None].chunk(3, dim=3)[0]
        _, key, value = context.flatten(0, 1)[None, None].chunk(3, dim=3)
        out.copy_(F.scaled_dot_product_attention(query, key, value).reshape(out.shape))
