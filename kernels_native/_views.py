"""Checks on the views that the public ops take. Errors name the argument."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_NOTHING = contextlib.nullcontext()
_OVERLAP_SEARCH_LIMIT: Any = 100_000  # NumPy's annotations leave out the limits that it takes


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int | str], device: torch.device | None = None
) -> None:
    """A letter in ``shape`` stands for any size."""
    if tensor.dim() != len(shape) or any(
        isinstance(want, int) and want != got for want, got in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} with x, not on {tensor.device}")


def check_channels_last(name: str, view: Tensor) -> None:
    if view.numel() and view.shape[1] > 1 and view.stride(1) != 1:
        raise ValueError(
            f"{name} must be channels-last (an NDHWC view), but its strides are {view.stride()}"
        )


def check_out(
    out: Tensor, shape: Sequence[int], inputs: dict[str, Tensor | None], in_place: str = ""
) -> None:
    """``out`` is on the first input's device. It may be the very same view as the input named
    ``in_place``, and overlap no other."""
    first = next(iter(inputs.values()))
    check_tensor("out", out, shape, None if first is None else first.device)
    if not out.numel():
        return
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(f"out overlaps itself: its strides are {out.stride()}")
        reach += stride * (size - 1)
    for name, tensor in inputs.items():
        if tensor is None or (name == in_place and _same_view(tensor, out)):
            continue
        if _overlap(tensor, out):
            raise ValueError(f"out overlaps {name}, which would be overwritten while it is read")


def _same_view(a: Tensor, b: Tensor) -> bool:
    def facts(t: Tensor) -> tuple[object, ...]:
        return t.data_ptr(), t.shape, t.stride(), t.element_size()

    return facts(a) == facts(b)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Exact for strided views. NumPy only does arithmetic on the addresses, and reads nothing."""

    def span(t: Tensor) -> range:
        storage = t.untyped_storage()
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def described(t: Tensor) -> numpy.ndarray:
        interface = {
            "version": 3,
            "data": (t.data_ptr(), True),
            "shape": tuple(t.shape),
            "strides": tuple(stride * t.element_size() for stride in t.stride()),
            "typestr": f"<u{t.element_size()}",
        }
        return numpy.asarray(SimpleNamespace(__array_interface__=interface))

    if not a.numel() or span(a).stop <= span(b).start or span(b).stop <= span(a).start:
        return False
    try:
        return bool(numpy.shares_memory(described(a), described(b), _OVERLAP_SEARCH_LIMIT))
    except RuntimeError:  # too hard to decide
        return True


def is_vectorised(view: Tensor) -> bool:
    """Whether the kernels can move the view eight channels at a time."""
    steps = [step for step, size in zip(view.stride(), view.shape, strict=True) if size > 1]
    return (
        view.element_size() == 2
        and view.stride(1) == 1
        and view.shape[1] % 8 == 0
        and view.data_ptr() % 16 == 0
        and view.stride(4) < 1 << 30
        and all(step > 0 for step in steps)
        and sum(step % 8 != 0 for step in steps) == 1
    )


def empty_channels_last(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    batch, channels, *rest = shape
    return like.new_empty((batch, *rest, channels), dtype=dtype).movedim(-1, 1)


def frames_of(view: Tensor) -> list[Tensor]:
    """The ``[H, W, C]`` frames, clip after clip."""
    return [frame for clip in view.movedim(1, -1) for frame in clip]


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    # Entering the device that is already current takes time, which a small layer's shows.
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return _NOTHING
    return torch.cuda.device(device.index)
