"""Checks on the views that the public ops take. Errors name the argument."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from ..util import FLOAT_DTYPES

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
    check_dtype(name, tensor.dtype)
    if device is not None:
        check_device(name, tensor, device)


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {dtype}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} with x, not on {tensor.device}")


def broadcast(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that two shapes broadcast to, if they do."""
    pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))
    if any(p != q and p != 1 and q != 1 for p, q in pairs):
        return None
    return tuple(q if p == 1 else p for p, q in reversed(pairs))


def broadcast_with(name: str, tensor: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    result = broadcast(tensor.shape, shape)
    if result is None:
        raise ValueError(
            f"{name} must broadcast against {list(shape)}, but has shape {list(tensor.shape)}"
        )
    return result


def check_out_dtype(out: Tensor | None, out_dtype: torch.dtype | None) -> None:
    if out_dtype is not None and not out_dtype.is_floating_point:
        raise TypeError(f"out_dtype must be a floating-point dtype, not {out_dtype}")
    if out is not None and out_dtype not in (None, out.dtype):
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")


def check_out(out: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if out.shape != tuple(shape):
        raise ValueError(f"out must have shape {list(shape)}, not {list(out.shape)}")
    if not out.is_floating_point():
        raise TypeError(f"out must have a floating-point dtype, not {out.dtype}")
    check_device("out", out, device)
    if not out.numel():
        return
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(f"out overlaps itself: its strides are {out.stride()}")
        reach += stride * (size - 1)


def overlapped_input(out: Tensor, inputs: Mapping[str, Tensor | None], in_place: str = "") -> str:
    """The name of an input that writing ``out`` would spoil, or "". The one named ``in_place`` is
    safe if it is the very same view."""
    for name, tensor in inputs.items():
        if tensor is None or (name == in_place and _same_view(tensor, out)):
            continue
        if _overlap(tensor, out):
            return name
    return ""


def check_no_overlap(out: Tensor, inputs: Mapping[str, Tensor | None], in_place: str = "") -> None:
    if name := overlapped_input(out, inputs, in_place):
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

    if a.device != b.device or not a.numel() or not b.numel():
        return False
    if span(a).stop <= span(b).start or span(b).stop <= span(a).start:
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
