"""A VAE that is called while later ComfyUI records its allocations, as a preview's is."""

import contextlib

import comfy.model_prefetch
import pytest
import torch
from halo_support import latent_for

from comfy_halo.engine.execute.arena import Arena
from comfy_halo.patches import patch_vae, records


@pytest.fixture
def graph(monkeypatch):
    """Holds whether the graph records, as ComfyUI's pause leaves it."""
    state = {"records": True}

    @contextlib.contextmanager
    def pause_malloc_graph(sync=False):
        state["records"] = False
        try:
            yield
        finally:
            state["records"] = True

    monkeypatch.setattr(
        comfy.model_prefetch, "pause_malloc_graph", pause_malloc_graph, raising=False
    )
    return state


@pytest.mark.parametrize("past_the_wrapper", [False, True])
def test_halo_allocates_outside_the_graph(small, machine, graph, monkeypatch, past_the_wrapper):
    def allocate(*arguments, inner=Arena.__init__):
        recorded.append(graph["records"])
        inner(*arguments)

    recorded, vae = [], patch_vae(small("wan21"))
    monkeypatch.setattr(Arena, "__init__", allocate)
    (vae.first_stage_model if past_the_wrapper else vae).decode(latent_for(vae, 1, 2, 2))
    assert recorded and not any(recorded) and graph["records"]


def test_stock_allocates_inside_it(small, machine, graph):
    recorded, vae = [], patch_vae(small("wan21"))
    layer = vae.first_stage_model.decoder.conv1
    with layer.register_forward_hook(lambda *_: recorded.append(graph["records"])):
        vae.decode(torch.zeros(1, 16, 1, 2, 2))
    assert records.latest()["ran_stock"] and recorded == [True]
