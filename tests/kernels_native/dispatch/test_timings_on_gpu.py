"""Real timings: their memory, their figures, and their running beside other work."""

import sys
from dataclasses import replace

import pytest
import torch

from comfy_halo.kernels_native import dispatch
from comfy_halo.kernels_native.conv import tiles
from comfy_halo.kernels_native.dispatch import (
    autotune,
    selection,
    selftest,
    trial_layer,
    tuner,
)
from comfy_halo.kernels_native.runtime import disk_cache

pytestmark = pytest.mark.gpu
CARD, PLENTY = torch.device("cuda", 0), 1 << 30


@pytest.fixture(autouse=True)
def findings(monkeypatch):
    """A card that the project has not measured, and of which nothing is known."""
    found = {}
    monkeypatch.setenv("HALO_BACKEND", "mma")
    monkeypatch.setattr(autotune, "TESTED_CAPABILITIES", ())
    monkeypatch.setattr(tuner, "_known", {})
    monkeypatch.setattr(disk_cache, "remember", found.__setitem__)
    monkeypatch.setattr(disk_cache, "recall", found.get)
    return found


@pytest.mark.parametrize(("channels", "m", "stride"), [(96, 4, 1), (512, 4, 1), (128, 1, 2)])
def test_a_timing_fits_its_room(channels, m, stride, monkeypatch):
    sizes = {"in_channels": channels, "out_channels": channels, "stride": (stride, stride)}
    shape = replace(autotune.FP16_ACCUMULATE_SHAPE, winograd_m=m, **sizes)
    named, bytes_for = [], trial_layer.bytes_for
    monkeypatch.setattr(trial_layer, "bytes_for", lambda *a: named.append(bytes_for(*a)) or 0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    answer = autotune.cudnn_is_faster(shape, CARD, room=PLENTY)
    assert answer is not None and autotune.cudnn_is_faster(shape, CARD, room=0) is answer
    assert torch.cuda.max_memory_allocated() - before <= max(named) <= PLENTY
    assert torch.cuda.memory_allocated() == before


def test_the_cards_rates_are_those_of_some_card():
    assert dispatch.measured_rates(CARD, 0) is None
    found = dispatch.measured_rates(CARD, PLENTY)
    assert 1e12 < found.multiply_adds < 1e15
    assert 1e8 < found.bus_bytes < found.memory_bytes < 1e13


def test_the_warm_up_leaves_a_call_nothing_to_do_and_spoils_no_graph(monkeypatch):
    module = sys.modules[dispatch.warm_up.__module__]
    monkeypatch.setattr(module, "_started", {})
    monkeypatch.setattr(selection, "_backends", {})
    monkeypatch.setattr(selftest, "_verdicts", {})
    monkeypatch.setattr(selftest, "TESTED_CAPABILITIES", ())
    x, graph = torch.zeros(8, device=CARD), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
        dispatch.warm_up(CARD, lambda: PLENTY)
        module._started[0][0].join()
    graph.replay()
    assert x.tolist() == [1] * 8

    monkeypatch.setattr(selftest, "check", None)
    backend = dispatch.select(CARD)
    assert backend.name == "mma" and dispatch.fp16_accumulate_pays(CARD, room=0) is not None
    assert autotune.with_timed_tiles(backend, tiles.TIMED_LAYERS, CARD, room=0).timed_tiles
