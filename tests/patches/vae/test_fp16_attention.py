"""H3's decoder attends with fp16 sums only where they are faster, and asked for or tried."""

import pytest
import torch
from halo_support import latent_for, transformers, worst_frame_psnr

from comfy_halo.kernels_native.attention import Fp16AttentionKernels
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import auto_precision


@pytest.fixture(params=["emulated", pytest.param("mma", marks=pytest.mark.gpu)])
def decode(request, monkeypatch):
    """On a card that gains from fp16 sums, it gives the worst frame's PSNR against fp32, the
    record, and whether any attention had fp16 sums."""
    shape, size, device = (2, 4), (7, 20, 24), "cuda"
    if request.param == "emulated":
        request.getfixturevalue("emulated_card")
        shape, size, device = (1, 2), (1, 2, 2), "cpu"
    monkeypatch.setenv("HALO_BACKEND", "mma")
    monkeypatch.setenv("HALO_FORCE_FP16_ACCUMULATE", "1")
    monkeypatch.setattr(auto_precision, "LEAST_PIXELS", 0)
    attend, calls = Fp16AttentionKernels.attend, []

    def run(spoil=1.0, **options):
        def counted(kernels, q, k, v, out, scratch, scale, finite):
            calls.append(kernels.is_native)
            attend(kernels, q, k, v, out, scratch, scale * spoil, finite)

        monkeypatch.setattr(Fp16AttentionKernels, "attend", counted)
        stock, in_fp32 = (
            transformers.seeded_h3(*shape, dtype=dtype, device=device)
            for dtype in (torch.float16, torch.float32)
        )
        latent = latent_for(stock, *size)
        result = patch_vae(stock, **options).decode(latent)
        record = records.latest()
        assert not record["ran_stock"] and all(calls), record["fallbacks"]
        return worst_frame_psnr(result, in_fp32.decode(latent)), record, bool(calls)

    with torch.inference_mode():
        yield run


@pytest.mark.parametrize("precision", ["full", "fp16_accumulate", "auto"])
def test_each_precision_keeps_the_promise(decode, precision):
    psnr, record, has_fp16_sums = decode(precision=precision)
    assert psnr >= 65 and has_fp16_sums == (precision != "full")
    assert record["precision"] == precision.replace("auto", "fp16_accumulate")


def test_auto_refuses_sums_that_spoil_a_crop(decode):
    psnr, record, _ = decode(spoil=1.1)
    assert psnr >= 65 and record["precision"] == "full" and "a crop" in record["precision_reason"]
