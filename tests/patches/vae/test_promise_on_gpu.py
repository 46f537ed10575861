"""The `full` promise, on the real widths with seeded weights, against stock ComfyUI in fp32."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from halo_support import result_psnr, seeded_latent, seeded_vae, synthetic_clip, worst_frame_psnr

from comfy_halo.engine.execute import pinned_pool
from comfy_halo.kernels_native.conv import launch, tiles
from comfy_halo.kernels_native.dispatch import autotune, select
from comfy_halo.kernels_native.log import warn_once
from comfy_halo.patches import patch_vae, records

pytestmark = pytest.mark.gpu
FRAMES, HEIGHT, WIDTH = 25, 264, 328


@pytest.fixture(autouse=True)
def _exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.inference_mode():
        yield


@functools.cache
def _vaes(family, harsh):
    return seeded_vae(family, harsh=harsh), seeded_vae(family, harsh=harsh, dtype=torch.float32)


@functools.cache
def _case(family, harsh, operation, frames):
    """The stock VAE, an input, the fp32 result, and stock's own PSNR."""
    stock, in_fp32 = _vaes(family, harsh)
    x = synthetic_clip(frames, HEIGHT, WIDTH)
    if operation == "decode":
        x = seeded_latent(1 + frames // 4, HEIGHT // 8, WIDTH // 8)
    exact = getattr(in_fp32, operation)(x)
    return stock, x, exact, result_psnr(operation, getattr(stock, operation)(x), exact)


def _force(backend, monkeypatch):
    if backend == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("HALO_BACKEND", backend)


@pytest.mark.parametrize("backend", ["wgmma", "mma"])
@pytest.mark.parametrize("frames", [1, FRAMES])
@pytest.mark.parametrize("operation", ["decode", "encode"])
@pytest.mark.parametrize("harsh", [False, True])
@pytest.mark.parametrize("family", ["wan21", "seedvr2"])
def test_full_precision(family, harsh, operation, frames, backend, monkeypatch, record_property):
    _force(backend, monkeypatch)
    stock, x, exact, stock_psnr = _case(family, harsh, operation, frames)
    call = getattr(patch_vae(stock), operation)
    result, record = call(x), records.latest()
    assert record["backend"] == backend and "redone" not in str(record["fallbacks"])
    psnr = result_psnr(operation, result, exact)
    record_property("psnr", f"{psnr:.1f} dB, stock {stock_psnr:.1f} dB")
    assert psnr >= min(stock_psnr - 1, 65)
    assert torch.equal(result, call(x))


@pytest.mark.parametrize("operation", ["decode", "encode"])
@pytest.mark.parametrize("harsh", [False, True])
@pytest.mark.parametrize("family", ["wan21", "seedvr2"])
def test_every_tile_that_a_timing_may_choose(
    family, harsh, operation, monkeypatch, record_property
):
    _force("mma", monkeypatch)
    stock, x, exact, stock_psnr = _case(family, harsh, operation, FRAMES)
    for tile in tiles.choices("mma", tiles.TIMED_LAYERS[0], tiles.MMA_SHARED_LIMIT)[1:]:
        if tile.row_winograd and stock.vae_dtype != torch.bfloat16:
            continue
        timed = select(stock.device).with_tiles(dict.fromkeys(tiles.TIMED_LAYERS, tile))
        monkeypatch.setattr(autotune, "with_timed_tiles", mock.Mock(return_value=timed))
        with mock.patch.object(launch, "launch", wraps=launch.launch) as launched:
            psnr = result_psnr(operation, getattr(patch_vae(stock), operation)(x), exact)
        assert tile.name in {call.args[0] for call in launched.call_args_list}
        assert "redone" not in str(records.latest()["fallbacks"])
        record_property(str(tile), f"{psnr:.1f} dB, stock {stock_psnr:.1f} dB")
        assert psnr >= min(stock_psnr - 1, 65)


@pytest.mark.parametrize("backend", ["wgmma", "mma", "cudnn"])
@pytest.mark.parametrize("operation", ["decode", "encode"])
@pytest.mark.parametrize("family", ["wan21", "seedvr2"])
def test_a_small_budget_keeps_the_promise_and_the_budget(family, operation, backend, monkeypatch):
    _force(backend, monkeypatch)
    stock, x, exact, stock_psnr = _case(family, False, operation, FRAMES)
    getattr(patch_vae(stock), operation)(x)
    budget = int(0.5 * records.latest()["peak_bytes"])
    call = getattr(patch_vae(stock, vram_budget_gb=budget / 2**30), operation)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call(x)
    assert torch.cuda.max_memory_allocated() - before <= records.latest()["peak_bytes"] <= budget
    assert torch.cuda.memory_allocated() == before
    assert result_psnr(operation, result, exact) >= min(stock_psnr - 1, 65)


def test_memory_that_cannot_be_pinned_gives_the_same_bits(monkeypatch, caplog):
    stock, x, _, _ = _case("seedvr2", False, "decode", FRAMES)
    patch_vae(stock).decode(x)
    patched = patch_vae(stock, vram_budget_gb=0.5 * records.latest()["peak_bytes"] / 2**30)
    expected = patched.decode(x)
    pinned_pool.clear()
    warn_once.cache_clear()
    runtime, turns = torch.cuda.cudart(), itertools.count()

    def every_other(address, size, flags):
        return runtime.cudaHostRegister(address, size if next(turns) % 2 else 0, flags)

    refusing = mock.Mock(wraps=runtime, cudaHostRegister=every_other)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: refusing)
    assert torch.equal(patched.decode(x), expected)
    assert "could not be pinned" in caplog.text


def test_weights_changed_in_place_are_packed_anew():
    stock, latent = seeded_vae("wan21", dim=32), seeded_latent(1, 8, 8)
    patched = patch_vae(stock)
    before = patched.decode(latent)
    stock.first_stage_model.decoder.middle[0].residual[2].weight.neg_()
    expected = stock.decode(latent)
    assert (
        worst_frame_psnr(before, expected) < 35 < worst_frame_psnr(patched.decode(latent), expected)
    )


def test_fp16_accumulation(monkeypatch, record_property):
    _force("mma", monkeypatch)
    monkeypatch.setenv("HALO_FORCE_FP16_ACCUMULATE", "1")
    stock, x, exact, _ = _case("seedvr2", False, "decode", FRAMES)
    psnr = result_psnr("decode", patch_vae(stock, precision="fp16_accumulate").decode(x), exact)
    assert records.latest()["precision"] == "fp16_accumulate"
    record_property("psnr", f"{psnr:.1f} dB")
    assert psnr >= 62


def test_an_overflow_is_redone_in_the_hosts_dtype():
    stock, in_fp32 = (seeded_vae("wan21", dim=32, dtype=d) for d in (torch.bfloat16, torch.float32))
    latent = seeded_latent(2, 8, 8).bfloat16().float() * 2.0**20
    result = patch_vae(stock).decode(latent)
    assert "redone" in str(records.latest()["fallbacks"])
    exact = in_fp32.decode(latent)
    assert worst_frame_psnr(result, exact) >= worst_frame_psnr(stock.decode(latent), exact) - 1


def test_a_real_out_of_memory_error_is_retried_exactly():
    stock, x, exact, stock_psnr = _case("wan21", False, "decode", FRAMES)
    patched = patch_vae(stock)
    patched.decode(x)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 0.6 * records.latest()["peak_bytes"]
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        result = patched.decode(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "smaller plan" in str(records.latest()["fallbacks"])
    assert result_psnr("decode", result, exact) >= stock_psnr - 1


def test_two_hundred_calls_and_cancels_leave_memory_where_it_began():
    import comfy.model_management as management
    import psutil

    stock = seeded_vae("wan21", dim=32)
    vaes = patch_vae(stock), patch_vae(stock, vram_budget_gb=0.15)
    work = [(vae.decode, seeded_latent(3, 24, 40)) for vae in vaes]
    work += [(vae.encode, synthetic_clip(9, 192, 320)) for vae in vaes]

    def held_after(calls):
        for index in range(calls):
            call, x = work[index % 4]
            if index % 5 == 4:
                management.interrupt_current_processing()
                with pytest.raises(management.InterruptProcessingException):
                    call(x)
            else:
                call(x)
        return torch.cuda.memory_allocated(), psutil.Process().memory_info().rss

    (vram, ram), (vram_after, ram_after) = held_after(24), held_after(200)
    assert vram_after == vram and ram_after < ram + (128 << 20)


def test_layers_left_to_cudnn_keep_the_promise(monkeypatch):
    _force("mma", monkeypatch)
    stock, x, exact, stock_psnr = _case("wan21", False, "decode", FRAMES)
    monkeypatch.setattr(autotune, "TESTED_CAPABILITIES", ())
    assert result_psnr("decode", patch_vae(stock).decode(x), exact) >= stock_psnr - 1
    monkeypatch.setattr(
        autotune, "cudnn_is_faster", lambda shape, _, room: shape.out_channels == 384
    )
    assert result_psnr("decode", patch_vae(stock).decode(x), exact) >= stock_psnr - 1
    assert "cuDNN runs layers of width 384" in str(records.latest()["fallbacks"])
