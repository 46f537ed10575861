"""Narrow VAEs through `patch_vae` on the emulated mma back end, against stock in fp32."""

import pytest
import torch
from halo_support import latent_for, result_psnr, seeded_vae, synthetic_clip

from comfy_halo.patches import patch_vae, records

LEAST_PSNR = 60


@pytest.mark.parametrize(
    ("family", "dim", "operation"),
    [("wan21", 8, "decode"), ("wan21", 8, "encode"), ("sd", 32, "decode")],
)
@torch.inference_mode()
def test_a_first_run_and_its_replay(
    emulated_card, poisoned_arena, monkeypatch, family, dim, operation
):
    stock, narrow = (
        seeded_vae(family, dim=dim, dtype=dtype, device="cpu")
        for dtype in (torch.float32, torch.float16)
    )
    patched = patch_vae(narrow)
    first = latent_for(stock, 2, 2, 3) if operation == "decode" else synthetic_clip(5, 16, 24)

    def check(given):
        emulated_card.launched.clear()
        ours = getattr(patched, operation)(given)
        record = records.latest()
        assert not record["ran_stock"] and record["backend"] == "mma" and not record["fallbacks"]
        assert any("conv_mma" in name for name in emulated_card.launched)
        assert result_psnr(operation, ours, getattr(stock, operation)(given)) > LEAST_PSNR

    def kept_alive(*size, empty=torch.empty, **options):
        allocated.append(empty(*size, **options))
        return allocated[-1]

    allocated = []
    monkeypatch.setattr(torch, "empty", kept_alive)
    check(first)
    # The replay gets other values and a new arena, and may not use the launcher.
    monkeypatch.delattr("comfy_halo.kernels_native.conv.launch.convolve")
    check(first.flip(-2))
