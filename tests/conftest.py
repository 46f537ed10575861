"""Make `comfy_halo`, `halo_support` and ComfyUI importable, and skip GPU tests without a GPU."""

import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent / "support"))
sys.path.insert(0, str(Path(__file__).parent / "emulation"))

import halo_support

# With no GPU the patch would step aside for stock code; the tests are about the engine.
if not torch.cuda.is_available():
    os.environ.setdefault("HALO_BACKEND", "torch")

halo_support.load_pack()
halo_support.use_comfyui_on_demand()

import halo_emulation  # noqa: E402 (it imports the pack)
from halo_emulation import cases  # noqa: E402


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_emulation: leaves out the `emulated` back end")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(cases.is_kept, items)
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


@pytest.fixture
def emulated_card(monkeypatch):
    """Makes the CPU an sm_89 card, on which selection finds the mma back end."""
    if reason := halo_emulation.unavailable():
        pytest.skip(reason)
    monkeypatch.delenv("HALO_BACKEND", raising=False)
    with halo_emulation.plug_in() as card, monkeypatch.context() as patch:
        halo_emulation.skip_first_use(patch, card)
        yield card


@pytest.fixture(
    params=[
        "torch",
        "emulated",
        pytest.param("wgmma", marks=pytest.mark.gpu),
        pytest.param("mma", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch, select_on_gpu):
    """Forces each back end in turn. The reference runs on the CPU, and so does "emulated": mma."""
    name = request.param
    if name == "emulated":
        request.getfixturevalue("emulated_card")
        name = "mma"
    monkeypatch.setenv("HALO_BACKEND", name)
    torch.manual_seed(0)
    if name == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if name != "torch":
        chosen = select_on_gpu()
        assert chosen.name == name, chosen.reason
    return name


@pytest.fixture
def device(request, backend):
    on_cpu = request.node.callspec.params["backend"] in ("torch", "emulated")
    return torch.device("cpu") if on_cpu else torch.device("cuda", 0)
