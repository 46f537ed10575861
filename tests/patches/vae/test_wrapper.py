"""Other nodes copy, clone and wrap the patched wrapper, and its stand-in model."""

import copy

import pytest
import torch
from halo_support import latent_for, seeded_vae

from comfy_halo.patches import patch_vae, records

pytestmark = pytest.mark.usefixtures("machine")


@pytest.fixture
def vae():
    return seeded_vae("sd", dim=32, dtype=torch.float32, device="cpu")


@pytest.fixture
def later_core(monkeypatch):
    """From 0.44, `clone` builds a plain VAE, and Select VAE Device takes the patcher's model."""
    import comfy.sd

    def clone(self):
        twin = object.__new__(comfy.sd.VAE)
        for name in vars(self).keys() - {"halo"}:
            setattr(twin, name, getattr(self, name))
        twin.patcher = self.patcher.clone()
        return twin

    from comfy_halo.patches.vae import wrapper

    if not hasattr(comfy.sd.VAE, "clone"):
        monkeypatch.setattr(comfy.sd.VAE, "clone", clone, raising=False)
    wrapper._patched_class.cache_clear()
    yield
    wrapper._patched_class.cache_clear()


def _assert_picture(vae, expected, latent, ran_stock):
    torch.testing.assert_close(vae.decode(latent), expected, rtol=0, atol=2e-4)
    assert records.latest()["ran_stock"] == ran_stock


@pytest.mark.parametrize("other_card", [False, True])
def test_halo_survives_clone_and_device_selection(vae, later_core, other_card):
    latent, patched = latent_for(vae, 1, 3, 3), patch_vae(vae, vram_budget_gb=2)
    patched.halo.owner, expected = "7", vae.decode(latent)
    clone = patched.clone()
    if other_card:
        other = seeded_vae("sd", dim=32, dtype=torch.float32, device="cpu", seed=1)
        clone.patcher, expected = other.patcher, other.decode(latent)
    clone.first_stage_model = clone.patcher.model
    _assert_picture(clone, expected, latent, ran_stock=False)
    record = records.latest()
    assert (record["owner"], record["budget_bytes"]) == ("7", 2 << 30)
    assert clone.patcher is not patched.patcher
    assert clone.memory_used_decode(latent.shape, torch.float32) == record["peak_bytes"]
    tiled = clone.decode_tiled(latent, tile_x=2, tile_y=2, overlap=1)
    torch.testing.assert_close(tiled, expected, rtol=0, atol=2e-4)


def test_stock_code_never_gets_halos_estimate(vae):
    shape, patched = (1, 4, 256, 256), patch_vae(vae)
    theirs = vae.memory_used_decode(shape, torch.float32)
    assert patched.memory_used_decode(shape, torch.float32) != theirs
    plain = object.__new__(type(vae))
    vars(plain).update(vars(patched))
    assert plain.memory_used_decode(shape, torch.float32) == theirs
    vae.first_stage_model.decoder.conv_in.register_forward_hook(lambda *_: None)
    assert patched.memory_used_decode(shape, torch.float32) == theirs


def test_the_stand_in_passes_for_the_model(vae):
    model, stand_in = vae.first_stage_model, patch_vae(vae).first_stage_model
    assert isinstance(stand_in, type(model)) and not hasattr(stand_in, "decode_tiled")
    stand_in.note = "kept"
    assert model.note == "kept"
    del stand_in.note
    assert not hasattr(model, "note")


def test_a_deep_copy_is_changed_alone(vae):
    latent, patched = latent_for(vae, 1, 3, 3), patch_vae(vae)
    expected, twins = vae.decode(latent), (copy.deepcopy(vae), copy.deepcopy(patched))
    _assert_picture(twins[1], expected, latent, ran_stock=False)
    for twin in twins:
        twin.first_stage_model.decoder.conv_out.padding_mode = "circular"
    _assert_picture(twins[1], twins[0].decode(latent), latent, ran_stock=True)
    _assert_picture(patched, expected, latent, ran_stock=False)


@pytest.mark.parametrize("where", ["wrapper", "model"])
def test_a_later_node_may_wrap_decode_and_unwrap_it(vae, where):
    latent, patched = latent_for(vae, 1, 3, 3), patch_vae(vae)
    plain, expected = vae.decode(latent), vae.decode(2 * latent)
    owner = patched if where == "wrapper" else patched.first_stage_model
    inner = owner.decode
    owner.decode = lambda z: inner(2 * z)
    hook = vae.first_stage_model.decoder.conv_in.register_forward_hook(lambda *_: None)
    _assert_picture(patched, expected, latent, ran_stock=True)
    hook.remove()
    owner.decode = inner
    _assert_picture(patched, plain, latent, ran_stock=False)


def test_a_pack_that_replaces_cores_decode_is_honoured(vae, monkeypatch):
    latent, patched, inner = latent_for(vae, 1, 3, 3), patch_vae(vae), type(vae).decode
    monkeypatch.setattr(type(vae), "decode", lambda self, z: 1 - inner(self, z))
    _assert_picture(patched, vae.decode(latent), latent, ran_stock=True)
    assert "replaced this VAE's decode" in patched.halo.summary


def test_a_model_that_is_compiled_later_still_decodes(vae):
    latent, patched = latent_for(vae, 1, 3, 3), patch_vae(vae)
    patched.first_stage_model = torch.compile(patched.first_stage_model, backend="eager")
    _assert_picture(patched, vae.decode(latent), latent, ran_stock=True)
    assert "compiled" in records.latest()["fallbacks"][0]


def test_another_packs_wrapper_passes_through():
    class Theirs:
        def decode(self, z):
            return z + 1

        def encode(self, x):
            return x - 1

    patched = patch_vae(Theirs())
    assert not patched.halo.active and patched.decode(torch.zeros(1)).item() == 1
