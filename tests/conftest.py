"""Make `comfy_halo`, `halo_support` and ComfyUI importable, and skip GPU tests without a GPU."""

import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent / "support"))

import halo_support

# With no GPU the patch would step aside for stock code; the tests are about the engine.
if not torch.cuda.is_available():
    os.environ.setdefault("HALO_BACKEND", "torch")

halo_support.load_pack()
halo_support.use_comfyui_on_demand()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture
def poisoned_arena(monkeypatch):
    """Fills the arena with NaN, so that reading what was never written shows."""
    empty = torch.empty

    def poisoned(*size, **options):
        tensor = empty(*size, **options)
        return tensor.fill_(255) if tensor.dtype == torch.uint8 else tensor

    monkeypatch.setattr(torch, "empty", poisoned)


@pytest.fixture(
    params=[
        "torch",
        pytest.param("wgmma", marks=pytest.mark.gpu),
        pytest.param("mma", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch, select_on_gpu):
    """Forces each back end in turn. The reference runs on the CPU."""
    monkeypatch.setenv("HALO_BACKEND", request.param)
    torch.manual_seed(0)
    if request.param == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if request.param != "torch":
        chosen = select_on_gpu()
        assert chosen.name == request.param, chosen.reason
    return request.param


@pytest.fixture
def device(backend):
    return torch.device("cpu") if backend == "torch" else torch.device("cuda", 0)
