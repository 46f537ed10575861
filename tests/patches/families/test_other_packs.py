"""Other nodes on either side of ours: their change shows in the picture, or Halo still runs."""

import copy

import pytest
import torch
from halo_support import latent_for, seeded_vae, synthetic_clip

from comfy_halo.patches import patch_vae, records


def _vae(family="sd", dim=32, seed=0):
    return seeded_vae(family, dim=dim, dtype=torch.float32, device="cpu", seed=seed)


class _Halved(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) / 2


def _object_patch(vae):
    """As KJNodes' Patch Triton VAE does: on a cloned patcher, applied while that is loaded."""
    vae = copy.copy(vae)
    vae.patcher = vae.patcher.clone()
    norm = vae.first_stage_model.decoder.norm_out
    vae.patcher.add_object_patch("decoder.norm_out", _Halved(norm))
    return vae


def _circular_padding(vae):
    vae.first_stage_model.decoder.conv_out.padding_mode = "circular"
    return vae


def _hook(vae):
    vae.first_stage_model.decoder.conv_in.register_forward_hook(lambda layer, x, y: y.flip(-1))
    return vae


def _layer_code(vae):
    layer = vae.first_stage_model.decoder.conv_out
    layer.forward = lambda x: type(layer).forward(layer, x) / 2
    return vae


def _layer(vae):
    block = vae.first_stage_model.decoder.mid.block_2
    block.swish = _Halved(block.swish)
    return vae


def _model_method(vae):
    decode = vae.first_stage_model.decode
    vae.first_stage_model.decode = lambda z: decode(z) / 2
    return vae


def _other_model(vae):
    vae = copy.copy(vae)
    vae.first_stage_model = _vae(seed=1).first_stage_model
    return vae


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "change",
    [_object_patch, _circular_padding, _hook, _layer_code, _layer, _model_method, _other_model],
)
def test_a_change_is_never_lost(change, before):
    stock = _vae()
    latent = latent_for(stock, 1, 3, 3)
    unchanged, expected = stock.decode(latent), change(_vae()).decode(latent)
    assert (expected - unchanged).abs().max() > 0.01
    if not before:
        stock = patch_vae(stock)
        stock.decode(latent)
    ours = patch_vae(change(stock)) if before else change(stock)
    torch.testing.assert_close(ours.decode(latent), expected, rtol=0, atol=2e-4)
    record = records.latest()
    assert record["ran_stock"]
    assert any(word in record["fallbacks"][0] for word in ("another node", "circular"))


def test_settings_made_after_the_first_call_run_on_halo():
    """As Lightricks' decoder-noise node makes them."""
    stock = _vae("ltx", dim=16)
    latent, ours, pictures = latent_for(stock, 1, 2, 2), patch_vae(stock), []
    unchanged = ours.decode(latent)
    ours.first_stage_model.decode_timestep, ours.first_stage_model.decode_noise_scale = 0.1, 0.1
    for vae in (stock, ours):
        torch.manual_seed(2)
        pictures.append(vae.decode(latent))
    assert not records.latest()["ran_stock"] and (pictures[0] - unchanged).abs().max() > 0.01
    torch.testing.assert_close(*pictures, rtol=0, atol=2e-4)


def test_a_change_to_the_decoder_leaves_the_encode_on_halo():
    stock, clip = _hook(_vae()), synthetic_clip(1, 16, 24)
    expected = stock.encode(clip)
    torch.testing.assert_close(patch_vae(stock).encode(clip), expected, rtol=0, atol=2e-4)
    assert not records.latest()["ran_stock"]


def test_an_object_patch_on_a_sibling_branch_stays_there():
    stock = _vae()
    latent = latent_for(stock, 1, 3, 3)
    expected, ours, theirs = stock.decode(latent), patch_vae(stock), _object_patch(stock)
    assert not torch.equal(theirs.decode(latent), expected)
    torch.testing.assert_close(ours.decode(latent), expected, rtol=0, atol=2e-4)
    assert not records.latest()["ran_stock"]


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_cores_device_selection(before):
    from comfy_extras.nodes_multigpu import SelectVAEDeviceNode

    def select(vae):
        return SelectVAEDeviceNode.execute(vae, "default").result[0]

    stock = _vae()
    ours = patch_vae(select(stock)) if before else select(patch_vae(stock))
    for operation, x in (
        ("decode", latent_for(stock, 1, 3, 3)),
        ("encode", synthetic_clip(1, 16, 24)),
    ):
        expected = getattr(stock, operation)(x)
        torch.testing.assert_close(getattr(ours, operation)(x), expected, rtol=0, atol=2e-4)
        assert not records.latest()["ran_stock"]


@pytest.mark.parametrize("family", ["ltx2", "flux2"])
def test_a_copy_that_drops_the_wrappers_class(narrow, family):
    """Newer ComfyUI's VAE.clone() makes a plain VAE around the same first_stage_model."""
    stock = narrow(family)
    clone = object.__new__(type(stock))
    vars(clone).update(vars(patch_vae(stock)))
    latent, clip = latent_for(stock, 2, 2, 2), synthetic_clip(1, 64, 64)
    for operation, x in (("decode", latent), ("encode", clip)):
        expected = getattr(stock, operation)(x)
        torch.testing.assert_close(getattr(clone, operation)(x), expected, rtol=0, atol=2e-4)
        assert not records.latest()["ran_stock"]
