"""Runs a plan from a tensor to a consumer, and leaves nothing behind however it stops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels_native.frame_io import ValueMap
from ...kernels_native.util import on_device
from ..ir import output_size
from ..plan import Plan, Staging
from .executor import execute
from .feed import Feed, Window
from .pinned import UNLIMITED, Pinning
from .staging import Consumer, Sink, Source
from .weights import Weights

# A new thread's first large copy starts a team of OpenMP threads, which only large results repay.
_THREADED_BYTES = 32 << 20


class Destination(NamedTuple):
    consume: Consumer
    dtype: torch.dtype
    #: Whether blocks are wanted on the CPU, rather than on the device that makes them.
    on_host: bool
    values: ValueMap = ValueMap()
    #: Whether blocks are consumed on a worker thread. They are complete by then, on any stream.
    threaded: bool = True


def into(result: Tensor, values: ValueMap = ValueMap()) -> Destination:  # noqa: B008
    """Fills ``[N, T, H, W, C]``, whatever its strides."""

    def consume(clip: int, frames: range, rows: range, block: Tensor) -> None:
        result[clip, frames.start : frames.stop, rows.start : rows.stop] = block

    on_host = result.device.type == "cpu"
    threaded = on_host and result.nbytes >= _THREADED_BYTES
    return Destination(consume, result.dtype, on_host, values, threaded)


def run(
    plan: Plan,
    weights: Weights,
    device: torch.device,
    clips: Tensor | Feed,
    destination: Destination,
    input_values: ValueMap = ValueMap(),  # noqa: B008
    on_progress: Callable[[float], None] = lambda done: None,
    *,
    pinning: Pinning = UNLIMITED,
) -> bool:
    """Takes ``[N, T, H, W, C]`` on any device. Returns whether every result was finite."""
    row = output_size(plan.program, plan.size).width, plan.program.output.channels
    way_in, way_out = plan.overhead.input, plan.overhead.output
    with (
        closing(clips.open(plan)) if isinstance(clips, Feed) else nullcontext(clips) as frames,
        staged(frames, destination, row, way_in, way_out, device, pinning) as (source, sink),
    ):
        return execute(
            plan,
            weights,
            source,
            sink,
            input_values=input_values,
            output_values=destination.values,
            on_progress=on_progress,
            pinning=pinning,
        )


@contextmanager
def staged(
    clips: Tensor | Window,
    destination: Destination,
    row: tuple[int, int],
    way_in: Staging,
    way_out: Staging,
    device: torch.device,
    pinning: Pinning,
) -> Iterator[tuple[Source, Sink]]:
    """A run's device, input and output. ``row`` is the output's width and channels. If the run
    ends without an error, every block has been consumed."""
    consume, dtype, on_host, _, threaded = destination
    with ExitStack() as cleanup, torch.no_grad():
        cleanup.enter_context(on_device(device))
        cleanup.enter_context(
            torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False)
        )
        source = Source(clips, device, way_in, pinning)
        cleanup.callback(source.close)
        sink = Sink(consume, row, dtype, device, way_out, pinning, on_host, threaded)
        cleanup.callback(sink.close)
        yield source, sink
        sink.drain()
