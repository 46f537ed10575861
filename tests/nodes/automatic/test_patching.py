"""What goes wrong while automatic mode patches costs speed, and never the prompt."""

from unittest import mock

import pytest
import torch
from halo_support import seeded_latent, seeded_vae
from halo_support.diffusion import patcher_of, seeded_block

from comfy_halo.kernels_native.dispatch import Backend
from comfy_halo.patches import automatic, patch_vae, records
from comfy_halo.patches.vae import reading, unpatched

ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("cuModuleLoadData failed: CUDA_ERROR_OUT_OF_MEMORY"),
    MemoryError("nvrtcCompileProgram failed"),
]
BUG = KeyError("a bug")


@pytest.fixture
def vae():
    with torch.inference_mode():
        yield seeded_vae("wan21", dim=16, device="cpu", dtype=torch.float32)


def failing_probe(error):
    """Every question about a card's kernels goes through this, which compiles and tests them."""
    return mock.patch.object(Backend, "select", side_effect=error)


@pytest.mark.plants_failure
@pytest.mark.parametrize("error", [*ERRORS, BUG], ids=repr)
def test_a_vae_decodes_although_the_card_cannot_be_probed(vae, error, monkeypatch):
    monkeypatch.setenv("HALO_BACKEND", "torch")
    latent = seeded_latent(1, 4, 4)
    with failing_probe(error):
        patched = automatic.patched_vae(vae)
        assert torch.equal(patched.decode(latent), vae.decode(latent))
        assert records.latest()["ran_stock"]
    patched.decode(latent)
    assert not records.latest()["ran_stock"]


@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_a_summary_needs_no_memory(vae, error):
    with failing_probe(error):
        assert patch_vae(vae).halo.summary.startswith("Wan 2.1")


@pytest.mark.parametrize("error", [*ERRORS, BUG], ids=repr)
def test_a_model_is_left_to_stock_if_the_card_cannot_be_probed(error, caplog):
    model = patcher_of(seeded_block(lambda ops: ops.Linear(256, 256), "int8", torch.float32, "cpu"))
    with failing_probe(error):
        assert not automatic.patched_model(model).object_patches
    assert "WARNING" in caplog.text and ("memory" in caplog.text.lower() or error is BUG)


def test_a_wrong_variable_leaves_both_to_stock(vae, monkeypatch):
    monkeypatch.setenv("HALO_BACKEND", "cuda")
    monkeypatch.setenv("HALO_VRAM_BUDGET_GB", "6,5")
    model = patcher_of(seeded_block(lambda ops: ops.Linear(256, 256), "int8", torch.float32, "cpu"))
    assert automatic.patched_model(model) is model
    latent = seeded_latent(1, 4, 4)
    assert torch.equal(automatic.patched_vae(vae).decode(latent), vae.decode(latent))
    assert "HALO_BACKEND is 'cuda'" in records.latest()["fallbacks"][0]


def test_a_vae_that_cannot_be_read_is_passed_on_unless_strict(vae, monkeypatch):
    monkeypatch.setattr(reading, "_read", mock.Mock(side_effect=BUG))
    assert automatic.patched_vae(vae) is vae
    monkeypatch.setenv("HALO_STRICT", "1")
    with pytest.raises(records.StrictError, match="could not patch a VAE"):
        automatic.patched_vae(vae)


def test_an_explicit_patch_wins_behind_a_rebuilt_wrapper(vae):
    explicit = patch_vae(vae, vram_budget_gb=3)
    rebuilt = unpatched(explicit)
    rebuilt.first_stage_model = explicit.first_stage_model
    assert automatic.patched_vae(rebuilt) is rebuilt
