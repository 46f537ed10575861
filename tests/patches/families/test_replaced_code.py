"""Another pack replaces a function that the stock VAE reaches, at any time: its effect is kept."""

import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.utils
import pytest
import torch
import torch.nn.functional as F
from comfy.ldm.modules.diffusionmodules import model as kl
from halo_support import latent_for, seeded_vae, synthetic_clip
from torch import nn

from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import probes


def _halved(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords) / 2


def _wrapped(owner, name):
    return lambda patch: patch.setattr(owner, name, _halved(getattr(owner, name)))


def _on_large_inputs_only(patch):
    inner = kl.interpolate_up
    patch.setattr(kl, "interpolate_up", lambda x, scale: inner(x, scale) / (1 + (x.shape[3] == 5)))


def _code_of_a_function(patch):
    def bilinear(x, scale_factor):
        return torch.nn.functional.interpolate(x, scale_factor=scale_factor, mode="bilinear")

    patch.setattr(kl.interpolate_up, "__code__", bilinear.__code__)


def _weights_as_they_are_cast(patch):
    inner = comfy.model_management.cast_to
    patch.setattr(comfy.model_management, "cast_to", lambda *a, **k: inner(*a, **k).sqrt())


CHANGES = {
    "a function of ComfyUI's": ("sd", _wrapped(kl, "interpolate_up")),
    "a function of torch.nn's": ("sd", _wrapped(F, "silu")),
    "a built-in of torch's": ("sd", _wrapped(F, "conv2d")),
    "a built-in that only torch calls": ("sd", _wrapped(torch, "group_norm")),
    "a method of a base class": ("sd", _wrapped(nn.Conv2d, "_conv_forward")),
    "one stock function for another": (
        "sd",
        lambda p: p.setattr(nn.SiLU, "forward", nn.ReLU.forward),
    ),
    "a function's code": ("sd", _code_of_a_function),
    "one that the test clip does not set off": ("sd", _on_large_inputs_only),
    "the cast of a weight": ("flux2", _weights_as_they_are_cast),
}


def _assert_as_stock(patched, stock, latent, ran_stock):
    expected = stock.decode(latent)
    torch.testing.assert_close(patched.decode(latent), expected, rtol=0, atol=2e-4)
    assert records.latest()["ran_stock"] == ran_stock, records.latest()["fallbacks"]
    return expected


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_shows_until_it_is_undone(narrow, change):
    family, apply = CHANGES[change]
    stock = narrow(family)
    patched, latent = patch_vae(stock), latent_for(stock, 1, 2, 5)
    if family == "flux2":
        latent = latent[..., :2]
    plain = _assert_as_stock(patched, stock, latent, ran_stock=False)
    with pytest.MonkeyPatch.context() as patch:
        apply(patch)
        changed = _assert_as_stock(patched, stock, latent, ran_stock=True)
        assert (changed - plain).abs().max() > 0.01
    _assert_as_stock(patched, stock, latent, ran_stock=False)


def test_a_replaced_function_that_only_halo_calls(narrow, monkeypatch):
    """On a CPU, ComfyUI's VAE attends with plain products."""
    stock = narrow("sd")
    patched, latent = patch_vae(stock), latent_for(stock, 1, 2, 2)
    patched.decode(latent)
    _wrapped(F, "scaled_dot_product_attention")(monkeypatch)
    _assert_as_stock(patched, stock, latent, ran_stock=True)


@pytest.mark.parametrize(("owner", "name"), [(kl, "interpolate_up"), (torch, "group_norm")])
def test_a_function_that_waits_for_its_option(monkeypatch, owner, name):
    option, inner = {"factor": 1}, getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: inner(*a, **k) * option["factor"])
    stock = seeded_vae("sd", dim=32, dtype=torch.float32, device="cpu")
    patched, latent = patch_vae(stock), latent_for(stock, 1, 2, 2)
    plain = _assert_as_stock(patched, stock, latent, ran_stock=True)
    assert "test_replaced_code" in records.latest()["fallbacks"][0]
    option["factor"] = 0.5
    assert (_assert_as_stock(patched, stock, latent, ran_stock=True) - plain).abs().max() > 0.01


@pytest.mark.parametrize(
    ("owner", "name"), [(comfy.utils, "tiled_scale"), (comfy.sd.VAE, "decode_tiled_")]
)
def test_a_pack_that_changes_the_tiles(narrow, monkeypatch, owner, name):
    stock = narrow("sd")
    patched, latent = patch_vae(stock), latent_for(stock, 1, 2, 2)
    monkeypatch.setattr(owner, name, _halved(getattr(owner, name)))
    assert torch.equal(patched.decode_tiled(latent), stock.decode_tiled(latent))
    assert name in records.latest()["fallbacks"][0]
    _assert_as_stock(patched, stock, latent, ran_stock=False)


@pytest.mark.parametrize("family", ["seedvr2", "ltx"])
def test_code_that_manages_memory_or_reports_progress_leaves_halo_on(narrow, monkeypatch, family):
    for name in ("intermediate_device", "get_total_memory", "load_models_gpu", "get_free_memory"):
        inner = getattr(comfy.model_management, name)
        monkeypatch.setattr(comfy.model_management, name, lambda *a, f=inner, **k: f(*a, **k))
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *a, **k: None)
    stock = narrow(family)
    patch_vae(stock).encode_tiled(synthetic_clip(1, 64, 64))
    assert not records.latest()["ran_stock"], records.latest()["fallbacks"]


@pytest.mark.parametrize("family", ["wan21", "seedvr2", "ltx", "sd"])
def test_stock_calls_and_offloading_keep_the_verdict(narrow, monkeypatch, family):
    stock = narrow(family)
    patched, latent = patch_vae(stock), latent_for(stock, 1, 2, 2)
    patched.decode(latent), stock.decode(latent)
    stock.patcher.unpatch_model(torch.device("cpu"))
    monkeypatch.delattr(probes, "on_stock")
    patched.decode(latent)
    assert not records.latest()["ran_stock"]
