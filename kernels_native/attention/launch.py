"""Launches attention with one wide head (csrc/attention/)."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ..catalog import ATTENTION_CLUSTER, ATTENTION_JOBS, ATTENTION_KERNELS, ATTENTION_QUERIES, abi
from ..runtime import DTYPE_CODES, addresses, launch, tensor_map
from ..util import ceil_div, round_up


def _maps(frames: Sequence[Tensor], box_rows: int) -> list[bytes]:
    height, width, depth = frames[0].shape
    layout = (depth, height * width), (2 * depth,), (abi.ATTENTION_CHUNK, box_rows), (1, 1), 2, 128
    return [tensor_map(frame.data_ptr(), *layout) for frame in frames]


def attend(frames: Sequence[Tensor], contexts: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """All are contiguous and of one 16-bit dtype, and the outputs' width has a kernel."""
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
