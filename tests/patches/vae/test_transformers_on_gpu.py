"""The `full` promise for the transformer decoders, at their real widths, against stock in fp32."""

import functools
import gc
from dataclasses import replace

import comfy.ldm.minimax.vae
import comfy.model_management
import comfy.quant_ops
import pytest
import torch
from halo_support import latent_for, transformers, worst_frame_psnr

from comfy_halo.engine.tokens import candidates, tiled_run
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.memory import vram
from comfy_halo.patches.vae import decode_stream

pytestmark = pytest.mark.gpu
_H3 = functools.partial(transformers.seeded_h3, 6)
#: In dB. Two roundings to int8 of nearly the same values differ by this much.
_INT8_SCATTER = 0.3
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
    if name == "ltx25" and not transformers.has_ltx25():
        pytest.skip("needs ComfyUI 0.33")
    build, options, (frames, *sides) = MODELS[name]
    stock = build(device="cuda", harsh=harsh, **options)
    in_fp32, inputs = build(device="cuda", harsh=harsh, dtype=torch.float32), []
    for latent in (latent_for(stock, frames, *sides), latent_for(stock, 1, *sides)):
        exact = in_fp32.decode(latent)
        psnr = worst_frame_psnr(stock.decode(latent), exact)
        inputs.append((latent, exact, min(psnr - (_INT8_SCATTER if options else 1), 65)))
    return stock, inputs


def _backends():
    return ["wgmma"] * (torch.cuda.get_device_capability() == (9, 0)) + ["mma"]


def _within_its_memory(stock, latent):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result, record = patch_vae(stock).decode(latent), records.latest()
    assert not record["ran_stock"], record["fallbacks"]
    assert torch.cuda.max_memory_allocated() - before <= record["peak_bytes"], record
    assert torch.cuda.memory_allocated() == before
    return result


@pytest.mark.parametrize("harsh", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_full_precision(name, harsh, monkeypatch, record_property):
    stock, inputs = _case(name, harsh)
    for backend in _backends():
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
    gc.collect()  # or earlier tests' models are freed in the middle of a measurement
    for share in (0, 0.5, 1):

        def fit(problem, budget, share=share):
            plans = candidates(*problem)
            return plans[int(share * (len(plans) - 1))]

        monkeypatch.setattr(vram, "fit", fit)
        assert worst_frame_psnr(_within_its_memory(stock, latent), exact) >= least, share


def test_halos_that_wait_in_ram_change_no_bit(monkeypatch):
    stock, _ = _case("ltx25", False)
    latent, results = latent_for(stock, 12, 8, 12), []
    patch_vae(stock).decode(latent[:, :, :1])
    gc.collect()
    for spills in (False, True):

        def fit(problem, budget, spills=spills):
            return replace(candidates(*problem)[0], step=8, burst=4, spills=spills)

        monkeypatch.setattr(vram, "fit", fit)
        results.append(_within_its_memory(stock, latent))
        assert ("waiting in RAM" in records.latest()["plan"]) == spills
    assert torch.equal(*results)


@pytest.mark.parametrize("is_faster", [False, True, None])
def test_the_int8_attention_of_later_comfyui(is_faster, monkeypatch):
    """None leaves the choice to the timing."""
    if not hasattr(comfy.quant_ops.ck, "int8_attention"):
        pytest.skip("needs the comfy-kitchen of ComfyUI 0.33")
    plain, ((latent, exact, _), _) = _case("h3 int8", False)
    in_fp16, stock = patch_vae(plain).decode(latent), _H3(device="cuda", int8=True)
    h3, attend = comfy.ldm.minimax.vae, comfy.quant_ops.ck.int8_attention
    monkeypatch.setattr(h3, "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE", True, raising=False)
    monkeypatch.setattr(
        h3, "optimized_attention", lambda *qkv, **_: attend(*qkv[:3]).transpose(1, 2).flatten(2)
    )
    if is_faster is not None:
        monkeypatch.setattr(tiled_run, "_is_faster", lambda *_: is_faster)
    least = worst_frame_psnr(stock.decode(latent), exact) - _INT8_SCATTER
    first = patch_vae(stock).decode(latent)
    gc.collect()
    assert torch.equal(_within_its_memory(stock, latent), first)
    assert worst_frame_psnr(first, exact) >= least
    assert is_faster is None or torch.equal(first, in_fp16) != is_faster


@pytest.mark.parametrize("name", ["h3", "h3 int8"])
def test_a_nan_spoils_no_more_than_in_stock(name, monkeypatch):
    stock, ((latent, _, _), _) = _case(name, False)
    latent = latent.clone()
    latent[0, 3, 1, 0, 0] = torch.nan
    spoiled = stock.decode(latent).isnan()
    for backend in _backends():
        monkeypatch.setenv("HALO_BACKEND", backend)
        result, record = patch_vae(stock).decode(latent), records.latest()
        assert not record["ran_stock"] and "NaN or infinite" in record["fallbacks"][-1]
        assert result[~spoiled].isfinite().all() and spoiled.float().mean() < 0.01


@pytest.mark.parametrize("vram_per_pixel", [0, 16])
def test_streamed_frames_have_the_same_bits(vram_per_pixel):
    stock, ((latent, _, _), _) = _case("h3 int8", False)
    vae, frames = patch_vae(stock), []
    decode_stream(vae, latent, lambda b: frames.append(b.clone()), vram_per_pixel=vram_per_pixel)
    assert len(frames) > 1 and frames[0].is_cuda == bool(vram_per_pixel)
    torch.cuda.synchronize()
    assert torch.equal(torch.cat(frames).cpu(), vae.decode(latent)[0])


@pytest.mark.parametrize("name", ["h3", "h3 int8"])
def test_offloaded_weights_give_the_same_bits(name, monkeypatch):
    stock, ((latent, _, _), _) = _case(name, False)
    expected = patch_vae(stock).decode(latent)
    gc.collect()  # ComfyUI fails if an earlier test's model is collected while it unloads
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
