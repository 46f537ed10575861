"""The `full` promise for each family, on real widths with seeded weights, against stock in fp32.

A family's weights take longer to make than all its calls, so one test makes all of them.
"""

import itertools
from unittest import mock

import comfy.model_management
import pytest
import torch
from halo_support import latent_for, result_psnr, seeded_vae, synthetic_clip, trained

from comfy_halo.engine.plan.tiling import Tiling
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import probes

pytestmark = pytest.mark.gpu

BOTH = ("decode", "encode")
#: The halves, and a latent's frames, height and width.
CASES = {
    "wan22": (BOTH, 4, 9, 13),
    "ltx": (BOTH, 4, 5, 7),
    "hunyuan15": (BOTH, 4, 9, 13),
    "sd": (BOTH, 1, 33, 41),
    "flux2": (BOTH, 1, 17, 21),
    "hunyuan": (BOTH, 5, 17, 21),
    "cogvideox": (BOTH, 5, 17, 21),
    "mochi": (("decode",), 3, 17, 21),
    "minimax": (("encode",), 5, 9, 21),
    "flux": (BOTH, 1, 33, 41),
    "ltx2": (("decode",), 4, 5, 7),
    "ltx090": (BOTH, 4, 5, 7),
}


@pytest.fixture(autouse=True)
def _exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    comfy.model_management.cleanup_models_gc()
    torch.cuda.empty_cache()


def _input(vae, operation, latents, height, width):
    if operation == "decode":
        return latent_for(vae, latents, height, width)
    rate = vae.downscale_index_formula[0] if latents > 1 else 1
    side = vae.spacial_compression_encode()
    return synthetic_clip(1 + (latents - 1) * rate, side * height, side * width)


def _backends():
    return ["wgmma"] * (torch.cuda.get_device_capability() == (9, 0)) + ["mma"]


def _call(vae, operation, x):
    torch.manual_seed(0)
    return getattr(vae, operation)(x)


@pytest.mark.parametrize("harsh", [False, True])
@pytest.mark.parametrize("family", CASES)
def test_full_precision(family, harsh, monkeypatch, force_plan, record_property):
    operations, latents, *size = CASES[family]
    stock = seeded_vae(family, harsh=harsh, drawn_on="cuda")
    in_fp32 = seeded_vae(family, harsh=harsh, drawn_on="cuda", dtype=torch.float32)
    backends, patched, broken, cases = _backends(), patch_vae(stock), [], []

    def check(label, backend, operation, x, exact, stock_psnr):
        monkeypatch.setenv("HALO_BACKEND", backend)
        result, record = _call(patched, operation, x), records.latest()
        assert record["backend"] == backend, record["fallbacks"]
        psnr = result_psnr(operation, result, exact)
        label = f"{operation} {label} {backend}"
        record_property(label, f"{psnr:.1f} dB, stock {stock_psnr:.1f} dB")
        if psnr < min(stock_psnr - 1, 65) or "redone" in str(record["fallbacks"]):
            broken.append((label, psnr, stock_psnr, record["fallbacks"]))
        return result

    for operation, frames in itertools.product(operations, {1, latents}):
        x = _input(stock, operation, frames, *size)
        exact = _call(in_fp32, operation, x)
        case = operation, x, exact, result_psnr(operation, _call(stock, operation, x), exact)
        cases += [case] * (frames == latents and not harsh)
        for backend in backends:
            result = check(f"{frames} latents", backend, *case)
            with mock.patch.object(probes, "on_stock", side_effect=AssertionError("checked again")):
                assert torch.equal(result, _call(patched, operation, x))

    for case in cases:
        check("first call", "cudnn", *case)  # its check against stock is outside any plan
    plans = force_plan(Tiling(4, 4, 2), squeeze=0.3)
    for case, backend in itertools.product(cases, [*backends, "cudnn"]):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        check("in bands", backend, *case)
        peak = torch.cuda.max_memory_allocated() - before
        if peak > plans[-1].bytes or not plans[-1].placement.host_bytes:
            broken.append((case[0], backend, peak, plans[-1].bytes, str(plans[-1])))
    assert not broken


@pytest.mark.parametrize(
    "family", ["sd", "flux2", "seedvr2", "hunyuan", "cogvideox", "mochi", "minimax", "ltx090"]
)
def test_flat_regions_under_group_norm(family, monkeypatch, record_property):
    """Each clip is encoded, and its latent in fp32 is decoded."""
    operations, latents, *_ = CASES.get(family, (BOTH, 4))
    stock = seeded_vae(family, drawn_on="cuda")
    in_fp32 = seeded_vae(family, drawn_on="cuda", dtype=torch.float32)
    side, broken = 256 // stock.spacial_compression_encode(), []
    clips = trained.with_flat_regions(_input(stock, "encode", latents, side, side))
    for name in ("black", "white", "nearly black", "letterboxed"):
        latent = _call(in_fp32, "encode", clips[name])
        for operation in operations:
            x = clips[name] if operation == "encode" else latent
            exact = _call(in_fp32, operation, x)
            stock_psnr = result_psnr(operation, _call(stock, operation, x), exact)
            for backend in _backends():
                monkeypatch.setenv("HALO_BACKEND", backend)
                psnr = result_psnr(operation, _call(patch_vae(stock), operation, x), exact)
                assert records.latest()["backend"] == backend, records.latest()["fallbacks"]
                label = f"{operation} {name} {backend}"
                record_property(label, f"{psnr:.1f} dB, stock {stock_psnr:.1f} dB")
                if psnr < min(stock_psnr - 1, 65):
                    broken.append((label, psnr, stock_psnr))
    assert not broken
