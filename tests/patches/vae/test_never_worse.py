"""Wherever stock returns a picture, Halo returns the same one, or tiles with a warning.

Each seed draws a family, an entry point, a size, a length, a batch, a budget, scarce memory, and
another node's change. `HALO_TEST_SEEDS=500` runs more of them.
"""

import copy
import os
import random

import pytest
import torch
from halo_support import latent_for, result_psnr, synthetic_clip

from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import parity_check
from comfy_halo.patches.vae.wrapper import decode_stream

FAMILIES = ("wan21", "wan22", "seedvr2", "ltx", "ltx2", "hunyuan", "hunyuan15", "cogvideox")
FAMILIES += ("mochi", "sd", "flux2")
FIXED_BYTES = 64 << 20


def _some(draw, vae, operation, kinds):
    network = getattr(vae.first_stage_model, f"{operation}r")
    return draw.choice([module for module in network.modules() if isinstance(module, kinds)])


def _hook(draw, vae, operation):
    layer = _some(draw, vae, operation, torch.nn.modules.conv._ConvNd)
    layer.register_forward_hook(lambda layer, x, y: 0.99 * y)


def _new_weight(draw, vae, operation):
    layer = _some(draw, vae, operation, torch.nn.modules.conv._ConvNd)
    layer.weight = torch.nn.Parameter(-layer.weight, requires_grad=False)


def _weight_in_place(draw, vae, operation):
    _some(draw, vae, operation, torch.nn.modules.conv._ConvNd).weight.mul_(1.5)


def _setting(draw, vae, operation):
    model = vae.first_stage_model
    model.decode_timestep, model.decode_noise_scale = 0.2, 0.1
    for module in model.modules():
        if isinstance(getattr(module, "eps", None), float):
            module.eps = 1e-3


def _ranges(draw, vae, operation):
    vae.process_output, vae.process_input = (lambda image: image.sigmoid_()), torch.sin


def _weight_patch(draw, vae, operation):
    names = [n for n in vae.get_sd() if n.startswith(f"{operation}r") and n.endswith(".weight")]
    name = draw.choice(names)
    vae.patcher = vae.patcher.clone()
    vae.patcher.add_patches({name: (torch.full_like(vae.get_sd()[name], 0.01),)}, 1.0)


CHANGES = (None, None, _hook, _new_weight, _weight_in_place, _setting, _ranges, _weight_patch)


def _input(draw, vae, operation):
    scale = vae.spacial_compression_decode()
    height, width = draw.randint(2, max(32 // scale, 2)), draw.randint(2, 128 // scale)
    if operation == "encode":
        frames = draw.choice([1, 2, 5, 9])
        return synthetic_clip(frames, scale * height + draw.randrange(8), scale * width)
    latent = latent_for(vae, draw.randint(1, 3), height, width, batch=draw.choice([1, 1, 2]))
    if draw.random() < 0.15:
        latent.view(-1)[-1] = torch.nan
    return latent


def _run(vae, entry, x):
    torch.manual_seed(0)
    if entry == "stream":
        frames = []
        decode_stream(vae, x, lambda block: frames.append(block.clone()))
        return torch.cat(frames)
    if entry.endswith("tiled"):  # tiles so large that stock takes one
        return getattr(vae, entry)(x, tile_x=4096, tile_y=4096, overlap=8)
    return getattr(vae, entry)(x)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HALO_TEST_SEEDS", 33))))
def test_halo_is_never_worse_than_stock(small, machine, monkeypatch, seed):
    # The first-call check would only hide a wrong result behind stock's.
    monkeypatch.setattr(parity_check, "disagreement", lambda *_: None)
    draw = random.Random(seed)
    entry = draw.choice(["decode", "decode", "stream", "decode_tiled", "encode", "encode_tiled"])
    operation = "encode" if entry.startswith("encode") else "decode"
    original = small(FAMILIES[seed % len(FAMILIES)])
    x = _input(draw, original, operation)
    change, is_later = draw.choice(CHANGES), draw.random() < 0.5
    stock, ours = (copy.deepcopy(original) if change else original for _ in range(2))
    if change and not is_later:
        change(random.Random(seed), ours, operation)
    if change:
        change(random.Random(seed), stock, operation)
    try:
        _run(patch_vae(ours), operation, x)
        expected = _run(stock, "stream" if entry == "stream" else operation, x)
    except (RuntimeError, ValueError):
        with pytest.raises((RuntimeError, ValueError)):
            _run(stock, operation, x)
        return

    roomy = records.latest()["peak_bytes"]
    vram = FIXED_BYTES + int(draw.uniform(0.7, 1.1) * max(roomy - FIXED_BYTES, 0))
    budget = draw.choice([0, 0, vram, 1 << 20])
    machine.vram = draw.choice([machine.vram, vram, vram])
    machine.ram = draw.choice([machine.ram, expected.nbytes, expected.nbytes + roomy - vram // 2])
    if draw.random() < 0.3:
        machine.area = 0.7 * x.shape[-2] * x.shape[-3 if operation == "encode" else -1]
    patched = patch_vae(ours, vram_budget_gb=budget / 2**30)
    if change and is_later:
        change(random.Random(seed), patched, operation)
    result, record = _run(patched, entry, x), records.latest()

    if record["ran_stock"]:
        assert record["fallbacks"] and "Halo failed" not in record["fallbacks"][0]
        expected = _run(stock, entry, x)
    else:
        assert record["peak_bytes"] <= min(budget or machine.vram, machine.vram)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    kept = expected.isfinite()
    if record["tiles"]:
        assert "were blended" in record["fallbacks"][-1] and result[kept].isfinite().all()
        assert result_psnr(operation, result.where(kept, 0), expected.where(kept, 0)) > 15
    else:
        torch.testing.assert_close(result[kept], expected[kept], rtol=1e-4, atol=3e-4)
