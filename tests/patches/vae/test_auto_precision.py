"""`auto` takes fp16 sums only where they keep the promise, and says why."""

import pytest
import torch
from halo_support import latent_for, seeded_vae, synthetic_clip, worst_frame_psnr

from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import auto_precision


@pytest.fixture(params=["emulated", pytest.param("mma", marks=pytest.mark.gpu)])
def case(request, monkeypatch):
    """On a card that gains from fp16 sums: how to build a Wan VAE, and a latent's size."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(auto_precision, "LEAST_PIXELS", 0)
    options, size = {}, (5, 33, 41)
    if request.param == "emulated":
        request.getfixturevalue("emulated_card")
        options, size = {"dim": 8, "device": "cpu"}, (2, 2, 2)
    monkeypatch.setenv("HALO_BACKEND", "mma")
    monkeypatch.setenv("HALO_FORCE_FP16_ACCUMULATE", "1")
    with torch.inference_mode():
        yield lambda dtype: seeded_vae("wan21", dtype=dtype, **options), size


def _add_cancelling_weights(vae):
    """Two equal sets of channels with large weights of opposite sign, which swamp fp16 sums."""
    block = vae.first_stage_model.decoder.middle[2].residual
    first, gain, second = block[2], block[3].gamma, block[6].weight
    for values in (first.weight, first.bias, gain):
        values[16:32] = values[:16]
    second[:, :16], second[:, 16:32] = 16, -16


def _decide(case, change=lambda vae: None):
    build, size = case
    stock, in_fp32 = build(torch.bfloat16), build(torch.float32)
    change(stock), change(in_fp32)
    latent = latent_for(stock, *size)
    exact = in_fp32.decode(latent)
    least = worst_frame_psnr(stock.decode(latent), exact) - 1

    def keeps_the_promise(**options):
        return worst_frame_psnr(patch_vae(stock, **options).decode(latent), exact) >= least

    return keeps_the_promise


def test_ordinary_weights_get_fp16_sums(case):
    assert _decide(case)()
    record = records.latest()
    assert record["precision"] == "fp16_accumulate" and not record["ran_stock"]
    assert "dB on a crop" in record["precision_reason"]


def test_weights_that_need_wide_sums_keep_them(case):
    keeps_the_promise = _decide(case, _add_cancelling_weights)
    # They miss the promise, or are so far off that the check against stock refuses them.
    assert not keeps_the_promise(precision="fp16_accumulate") or records.latest()["ran_stock"]
    assert keeps_the_promise()
    record = records.latest()
    assert record["precision"] == "full" and "a crop" in record["precision_reason"]


def test_an_encode_is_tried_on_its_pixels_only_if_asked(case):
    stock, clip = case[0](torch.bfloat16), synthetic_clip(5, 16, 16)
    patch_vae(stock).encode(clip)
    assert (records.latest()["precision"], records.latest()["precision_reason"]) == ("full", "")
    patch_vae(stock, encode_precision="auto").encode(clip)
    assert records.latest()["precision"] == "fp16_accumulate"


def test_a_small_call_has_no_trial(case, monkeypatch):
    monkeypatch.setattr(auto_precision, "LEAST_PIXELS", 16 * 16 + 1)
    monkeypatch.delattr(auto_precision, "trial")
    stock = case[0](torch.bfloat16)
    patch_vae(stock).decode(latent_for(stock, 1, 2, 2))
    record = records.latest()
    assert record["precision"] == "full" and "too small" in record["precision_reason"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan22", "ltx", "ltx2", "flux", "cogvideox", "seedvr2"])
def test_whatever_is_chosen_keeps_the_promise(family, monkeypatch, record_property):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(auto_precision, "LEAST_PIXELS", 0)
    monkeypatch.setenv("HALO_BACKEND", "mma")
    monkeypatch.setenv("HALO_FORCE_FP16_ACCUMULATE", "1")
    stock = seeded_vae(family, drawn_on="cuda")
    in_fp32 = seeded_vae(family, drawn_on="cuda", dtype=torch.float32)
    side = 256 // stock.spacial_compression_decode()
    latent = latent_for(stock, 3 if stock.latent_dim == 3 else 1, side, side)

    def decode(vae):
        torch.manual_seed(0)
        with torch.inference_mode():
            return vae.decode(latent)

    exact = decode(in_fp32)
    least = min(worst_frame_psnr(decode(stock), exact) - 1, 65)
    psnr, record = worst_frame_psnr(decode(patch_vae(stock)), exact), records.latest()
    record_property("psnr", f"{psnr:.1f} dB, least {least:.1f}; {record['precision_reason']}")
    assert "dB on a crop" in record["precision_reason"] and psnr >= least


def test_the_crop_is_the_centre_of_the_first_frames():
    network = type("Network", (), {"probe": (16, 2, 4, 4)})
    latent = torch.randn(2, 16, 9, 20, 40)
    assert torch.equal(auto_precision.crop_of(latent, network, 320), latent[:1, :, :2, 2:18, 12:28])
