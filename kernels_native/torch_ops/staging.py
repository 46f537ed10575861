"""Copies that let the convolution and norm ops take any ``[N, C, T, H, W]`` view."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from ..log import warn_once
from ..util import round_up
from .checks import empty_channels_last, is_vectorised, overlapped_input

_NOT_VECTORISED = "is not an NDHWC view in aligned runs of 8 channels"


def _padded_like(view: Tensor) -> Tensor:
    size = (view.shape[0], round_up(view.shape[1], 8), *view.shape[2:])
    return empty_channels_last(view, size, view.dtype)


def staged_input(op: str, name: str, view: Tensor) -> Tensor:
    """The view itself; or, where 16-byte accesses cannot reach it, a copy padded to 8 channels."""
    if is_vectorised(view):
        return view
    warn_once(f"{op} copies {name}, which {_NOT_VECTORISED}")
    staged, channels = _padded_like(view), view.shape[1]
    staged[:, :channels] = view
    staged[:, channels:] = 0
    return staged


@contextmanager
def staged_output(
    op: str, out: Tensor, inputs: Mapping[str, Tensor | None], in_place: str, for_kernel: bool
) -> Iterator[Tensor]:
    """Where to write: ``out``, or a temporary that is copied to it afterwards.

    ``out`` may be the very same view as the input named ``in_place`` without needing one. A
    kernel's temporary is padded to 8 channels.
    """
    if name := overlapped_input(out, inputs, in_place):
        warn_once(f"{op} copies out, which overlaps {name}")
    elif for_kernel and not is_vectorised(out):
        warn_once(f"{op} copies out, which {_NOT_VECTORISED}")
    else:
        yield out
        return
    staged = _padded_like(out) if for_kernel else empty_channels_last(out, out.shape, out.dtype)
    yield staged
    out.copy_(staged[:, : out.shape[1]])
