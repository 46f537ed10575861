"""What every launcher shares: element type codes, frame layouts and the launch itself."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from . import _driver, _loader
from ._frames import Frames
from ._tape import Pointers, recording

DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}


class Card(NamedTuple):
    name: str
    capability: int
    multiprocessors: int


@cache
def card(device_index: int) -> Card:
    found = torch.cuda.get_device_properties(device_index)
    return Card(found.name, 10 * found.major + found.minor, found.multi_processor_count)


def layout(frame: Tensor) -> tuple[int, int, int]:
    """A 16-bit frame's FrameLayout."""
    return 2 * frame.stride(0), 2 * frame.stride(1), DTYPE_CODES[frame.dtype]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def addresses(frames: Frames, length: int) -> list[int]:
    """A table of ``length`` addresses, zero where there is no frame."""
    table = [0 if frame is None else frame.data_ptr() for frame in frames]
    return table + [0] * (length - len(table))


def launch(
    name: str,
    device: torch.device,
    grid: tuple[int, int, int],
    threads: int,
    params: bytes,
    shared_bytes: int = 0,
    cluster: int = 1,
    pointers: Pointers | None = None,
) -> None:
    """Launches on torch's current stream. The caller has made ``device`` current."""
    # torch.cuda.current_stream takes as long as the launch itself.
    index = device.index
    stream, function = torch._C._cuda_getCurrentRawStream(index), _loader.function(name, index)
    _driver.launch(function, grid, threads, shared_bytes, stream, params, cluster)
    if (tape := recording.tape) is not None:
        assert pointers is not None, f"{name} cannot be recorded"
        tape.add(function, grid, threads, shared_bytes, params, cluster, pointers)
