import functools
import math
from types import SimpleNamespace

import psutil
import pytest
import torch
from halo_support import seeded_vae

GIB = 2**30


@pytest.fixture(scope="session")
def small():
    """Gives a family's stock fp32 VAE on the CPU, narrowed and seeded. Do not change it."""

    @functools.cache
    def build(family):
        dim = {"wan21": 8, "wan22": 8, "hunyuan15": 16, "ltx": 16, "ltx2": 16}.get(family, 32)
        with torch.inference_mode():
            return seeded_vae(family, dim=dim, dtype=torch.float32, device="cpu")

    return build


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """The free memory that ComfyUI and psutil report, for a test to set. Halo's margins are taken
    away and its tiles are an eighth of the size, so that a small clip can be too large.

    `area` refuses any larger input outright. That gives tiles without the thin bands of a plan that
    only just fits, which take the CPU a long time."""
    import comfy.model_management as management

    from comfy_halo.engine.plan.search import BudgetTooSmall, fit
    from comfy_halo.patches.memory import ram, vram
    from comfy_halo.patches.vae import ladder, tiles

    def fit_up_to_an_area(call, budget):
        if call.size.height * call.size.width > state.area:
            raise BudgetTooSmall(budget, budget + 1)
        return fit(call, budget)

    state = SimpleNamespace(vram=64 * GIB, ram=64 * GIB, swap=0, reserve=0, area=math.inf)
    memory = psutil.virtual_memory()

    def free_memory(device=None, torch_free_too=False):
        return (state.vram, 0) if torch_free_too else state.vram

    monkeypatch.setenv("HALO_BACKEND", "torch")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=state.ram))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=state.swap))
    monkeypatch.setattr(management, "WINDOWS", False)  # whose page file would hold any result
    monkeypatch.setattr(management, "get_free_memory", free_memory)
    monkeypatch.setattr(management, "extra_reserved_memory", lambda: state.reserve)
    monkeypatch.setattr(vram, "fit", fit_up_to_an_area)
    monkeypatch.setattr(ladder, "fit", fit_up_to_an_area)
    monkeypatch.setattr(vram, "_GRAIN", 1)
    monkeypatch.setattr(ram, "_HEADROOM", 0)
    monkeypatch.setattr(ram, "_TRIFLE", 2 << 20)  # room for staging
    monkeypatch.setattr(ram, "_MEMBERSHIP", tmp_path / "no container")
    monkeypatch.setattr(tiles, "SMALLEST_SIDE", tiles.SMALLEST_SIDE // 8)
    monkeypatch.setattr(tiles, "OVERLAP", tiles.OVERLAP // 8)
    with torch.inference_mode():
        yield state


@pytest.fixture
def as_comfyuis_own(request, monkeypatch):
    """Makes the test module's functions pass for those of a later ComfyUI."""
    from comfy_halo.patches.guards import provenance

    package = request.module.__name__.partition(".")[0]
    monkeypatch.setattr(provenance, "_STOCK", provenance._STOCK | {package})
