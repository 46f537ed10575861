"""Tiles of the real size, and spoiled latents, on the kernels. The weights are seeded."""

import psutil
import pytest
import torch
from halo_support import latent_for, result_psnr, seeded_vae, synthetic_clip

from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae.wrapper import decode_stream

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_mma(monkeypatch):
    monkeypatch.setenv("HALO_BACKEND", "mma")
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("operation", ["decode", "encode"])
@pytest.mark.parametrize("family", ["seedvr2", "hunyuan"])
def test_tiles_keep_the_budget_and_beat_stocks(family, operation, monkeypatch):
    import nodes

    stock, clip = seeded_vae(family, drawn_on="cuda"), synthetic_clip(9, 576, 1280)
    if operation == "decode":
        x = stock.encode(clip)  # unlike noise, its statistics differ from tile to tile
        (theirs,) = nodes.VAEDecodeTiled().decode(stock, {"samples": x}, 512)
    else:
        x, theirs = clip, nodes.VAEEncodeTiled().encode(stock, clip, 512, 64)[0]["samples"]
    untiled = getattr(stock, operation)(x)
    getattr(patch_vae(stock), operation)(x)
    budget = int(0.6 * records.latest()["peak_bytes"])

    memory, swap = psutil.virtual_memory(), psutil.swap_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1 << 30))
    monkeypatch.setattr(psutil, "swap_memory", lambda: swap._replace(free=0))
    patched = patch_vae(stock, vram_budget_gb=budget / 2**30)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours, record = getattr(patched, operation)(x), records.latest()
    assert record["tiles"] > 1 and torch.cuda.max_memory_allocated() - before <= budget
    theirs = theirs.reshape(untiled.shape)
    assert result_psnr(operation, ours, untiled) >= result_psnr(operation, theirs, untiled)


@pytest.mark.parametrize("family", ["wan21", "seedvr2", "ltx2"])
def test_a_spoiled_latent_gives_every_frame_that_stock_gives(family):
    stock, frames = seeded_vae(family, dim=32, drawn_on="cuda"), []
    latent = latent_for(stock, 5, 8, 12, batch=2)
    latent[0, 0, -1, 0, 0] = torch.nan
    expected = stock.decode(latent).flatten(0, 1)
    kept = expected.isfinite().flatten(1).all(1)
    decode_stream(patch_vae(stock), latent, lambda block: frames.append(block.clone()))
    assert not records.latest()["ran_stock"] and "sampler" in records.latest()["fallbacks"][-1]
    assert len(kept) // 2 <= kept.sum() < len(kept)
    assert result_psnr("decode", torch.cat(frames)[kept], expected[kept]) > 40
