"""Launches attention with one wide head (csrc/attention/)."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from torch import Tensor

from ._frames import ceil_div, round_up
from ._launch import DTYPE_CODES, addresses, launch
from ._tape import tensor_map
from ._variants import ATTENTION_KERNELS

_JOBS = 4
_PARAMS = struct.Struct(f"<{128 * _JOBS}s{128 * _JOBS}s{_JOBS}Q3if16x")
_QUERIES, _KEYS, _CHUNK, _CLUSTER = 128, 128, 64, 2
#: The queries and the ring, then the barriers and the alignment.
_SHARED_BYTES = (224 + 2) * 1024


def _maps(frames: Sequence[Tensor], box_rows: int) -> bytes:
    height, width, depth = frames[0].shape
    layout = (depth, height * width), (2 * depth,), (_CHUNK, box_rows), (1, 1), 2, 128
    return b"".join(tensor_map(frame.data_ptr(), *layout) for frame in frames)


def attend(frames: Sequence[Tensor], contexts: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """All are contiguous and of one 16-bit dtype, and the outputs' width has a kernel."""
    height, width, channels = outputs[0].shape
    queries, keys = height * width, math.prod(contexts[0].shape[:2])
    device, blocks = outputs[0].device, round_up(ceil_div(queries, _QUERIES), _CLUSTER)
    for start in range(0, len(frames), _JOBS):
        own = slice(start, start + _JOBS)
        params = _PARAMS.pack(
            _maps(frames[own], _QUERIES),
            _maps(contexts[own], _KEYS // _CLUSTER),
            *addresses(outputs[own], _JOBS),
            queries,
            keys,
            DTYPE_CODES[outputs[0].dtype],
            math.log2(math.e) / math.sqrt(channels),
        )
        grid = (blocks, 2, len(frames[own]))
        launch(ATTENTION_KERNELS[channels], device, grid, 384, params, _SHARED_BYTES, _CLUSTER)
