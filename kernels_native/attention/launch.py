"""Launches attention with one wide head (csrc/attention/).

All tensors are contiguous and of one 16-bit dtype, and the outputs' width has a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ..catalog import ATTENTION_CLUSTER, ATTENTION_JOBS, ATTENTION_KERNELS, ATTENTION_QUERIES, abi
from ..catalog import wide_attention as wide
from ..runtime import DTYPE_CODES, addresses, launch, tensor_map
from ..util import ceil_div, round_up


def _maps(frames: Sequence[Tensor], box_rows: int) -> list[bytes]:
    height, width, depth = frames[0].shape
    layout = (depth, height * width), (2 * depth,), (abi.ATTENTION_CHUNK, box_rows), (1, 1), 2, 128
    return [tensor_map(frame.data_ptr(), *layout) for frame in frames]


def attend_wgmma(
    frames: Sequence[Tensor], contexts: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    height, width, channels = outputs[0].shape
    queries, keys = height * width, math.prod(contexts[0].shape[:2])
    blocks = round_up(ceil_div(queries, ATTENTION_QUERIES), ATTENTION_CLUSTER)
    for start in range(0, len(frames), ATTENTION_JOBS):
        own = slice(start, start + ATTENTION_JOBS)
        params = abi.ATTENTION.pack(
            query_maps=_maps(frames[own], ATTENTION_QUERIES),
            context_maps=_maps(contexts[own], abi.ATTENTION_KEYS // ATTENTION_CLUSTER),
            outputs=addresses(outputs[own]),
            queries=queries,
            keys=keys,
            dtype=DTYPE_CODES[outputs[0].dtype],
            log2_scale=math.log2(math.e) / math.sqrt(channels),
        )
        launch(
            ATTENTION_KERNELS[channels],
            outputs[0].device,
            (blocks, 2, len(frames[own])),
            params,
            shared_bytes=abi.ATTENTION_SHARED_BYTES,
            cluster=ATTENTION_CLUSTER,
        )


def attend_mma(
    frames: Sequence[Tensor], contexts: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    height, width, channels = outputs[0].shape
    tile = wide.TILES[channels]
    for start in range(0, len(frames), wide.JOBS):
        own = slice(start, start + wide.JOBS)
        params = wide.PARAMS.pack(
            frames=addresses(frames[own]),
            contexts=addresses(contexts[own]),
            outputs=addresses(outputs[own]),
            queries=height * width,
            keys=math.prod(contexts[0].shape[:2]),
            dtype=DTYPE_CODES[outputs[0].dtype],
            log2_scale=math.log2(math.e) / math.sqrt(channels),
        )
        grid = (ceil_div(height * width, tile.queries), len(frames[own]), 1)
        launch(tile.name, outputs[0].device, grid, params, shared_bytes=tile.shared_bytes)
