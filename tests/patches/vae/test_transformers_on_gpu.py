"""The `full` promise for the transformer decoders, at their real widths, against stock in fp32."""

import functools

import comfy.model_management
import pytest
import torch
from halo_support import latent_for, transformers, worst_frame_psnr

from comfy_halo.engine.tokens import candidates
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.memory import vram

pytestmark = pytest.mark.gpu
_H3 = functools.partial(transformers.seeded_h3, 6)
#: How each is built, what the fp32 model lacks, and a clip's latent.
MODELS = {
    "h3": (_H3, {}, (8, 17, 20)),
    "h3 int8": (_H3, {"int8": True}, (8, 17, 20)),
    "ltx25": (transformers.seeded_ltx25, {}, (7, 5, 3)),
}


@pytest.fixture(autouse=True)
def _exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.inference_mode():
        yield


@functools.lru_cache(maxsize=1)
def _case(name, harsh):
    """The stock VAE; and for a clip and a still: the latent, fp32's result, and the least PSNR."""
    if name != "h3" and not transformers.has_ltx25():
        pytest.skip("needs ComfyUI 0.33")
    build, options, (frames, *sides) = MODELS[name]
    stock = build(device="cuda", harsh=harsh, **options)
    in_fp32, inputs = build(device="cuda", harsh=harsh, dtype=torch.float32), []
    for latent in (latent_for(stock, frames, *sides), latent_for(stock, 1, *sides)):
        exact = in_fp32.decode(latent)
        psnr = worst_frame_psnr(stock.decode(latent), exact)
        # Two roundings to int8 of nearly the same values differ by this much.
        inputs.append((latent, exact, min(psnr - (0.5 if options else 1), 65)))
    return stock, inputs


@pytest.mark.parametrize("harsh", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_full_precision(name, harsh, monkeypatch, record_property):
    stock, inputs = _case(name, harsh)
    for backend in ["wgmma"] * (torch.cuda.get_device_capability() == (9, 0)) + ["mma"]:
        monkeypatch.setenv("HALO_BACKEND", backend)
        for latent, exact, least in inputs:
            result, record = patch_vae(stock).decode(latent), records.latest()
            assert not record["ran_stock"] and record["backend"] != "torch", record["fallbacks"]
            psnr = worst_frame_psnr(result, exact)
            record_property(f"{backend} {latent.shape[2]}", f"{psnr:.1f} dB, least {least:.1f} dB")
            assert psnr >= least
            assert torch.equal(result, patch_vae(stock).decode(latent))


@pytest.mark.parametrize("name", MODELS)
def test_plans_keep_the_promise_and_their_memory(name, monkeypatch):
    stock, ((latent, exact, least), _) = _case(name, False)
    patch_vae(stock).decode(latent)
    for share in (0, 0.5, 1):

        def fit(problem, budget, share=share):
            plans = candidates(*problem)
            return plans[int(share * (len(plans) - 1))]

        monkeypatch.setattr(vram, "fit", fit)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result, record = patch_vae(stock).decode(latent), records.latest()
        assert torch.cuda.max_memory_allocated() - before <= record["peak_bytes"], record
        assert torch.cuda.memory_allocated() == before
        assert worst_frame_psnr(result, exact) >= least, record


@pytest.mark.parametrize("name", ["h3", "h3 int8"])
def test_offloaded_weights_give_the_same_bits(name, monkeypatch):
    stock, ((latent, _, _), _) = _case(name, False)
    expected = patch_vae(stock).decode(latent)
    comfy.model_management.unload_all_models()
    stock.patcher.patch_model(stock.device, lowvram_model_memory=1)
    monkeypatch.setattr(vram, "load", lambda vae, memory_required: None)
    try:
        assert stock.first_stage_model.decoder.transformer_blocks[0].ff.w1.weight.is_cpu
        result = patch_vae(stock).decode(latent)
    finally:
        stock.patcher.unpatch_model(torch.device("cpu"))
    assert not records.latest()["ran_stock"], records.latest()["fallbacks"]
    assert torch.equal(result, expected)
