"""The output's ring of staging slots, on the CPU, with streams that finish everything at once."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

from comfy_halo.engine.execute import staging
from comfy_halo.engine.execute.pinned import UNLIMITED
from comfy_halo.engine.plan.overhead import HOST_SLOTS, Staging

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
BLOCKS = 3 * HOST_SLOTS + 1


@pytest.fixture(params=[True, False], ids=["threaded", "inline"])
def threaded(request, monkeypatch):
    for name in ("current_stream", "Stream", "Event"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    ring = staging._Ring
    monkeypatch.setattr(staging, "_Ring", lambda size, dtype, _, pins: ring(size, dtype, CPU, pins))
    return request.param


def _send(consume, threaded):
    blocks = Staging(30, BLOCKS)
    sink = staging.Sink(consume, (5, 3), torch.float32, CUDA, blocks, UNLIMITED, True, threaded)
    with contextlib.closing(sink):
        for frame in range(BLOCKS):
            with sink.receive(0, range(frame, frame + 1), range(2)) as block:
                block.fill_(frame)
        sink.drain()


def test_every_block_arrives_in_order_before_its_slot_is_reused(threaded):
    seen, threads = [], set()

    def consume(clip, frames, rows, block):
        seen.append((frames.start, block.unique().tolist()))
        threads.add(threading.current_thread())

    _send(consume, threaded)
    assert seen == [(frame, [frame]) for frame in range(BLOCKS)]
    assert (threads == {threading.current_thread()}) != threaded


@pytest.mark.parametrize("failing", [0, BLOCKS - 1])
def test_a_consumers_error_is_raised_and_nothing_follows_it(threaded, failing):
    seen = []

    def consume(clip, frames, rows, block):
        seen.append(frames.start)
        if frames.start == failing:
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        _send(consume, threaded)
    assert seen == list(range(failing + 1))
