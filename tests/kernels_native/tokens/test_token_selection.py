"""Which kernels the token ops take on a card that the project has not tested, and why."""

import halo_emulation
import pytest
import torch

from comfy_halo.kernels_native.catalog import variants_in
from comfy_halo.kernels_native.dispatch import selftest
from comfy_halo.kernels_native.tokens import select_tokens

CPU, FP8 = torch.device("cpu", 0), torch.float8_e4m3fn


def test_the_portable_kernels_pass_their_self_test(emulated_card):
    names = variants_in("token_passes", "token_passes_fp8", "token_mma")
    assert selftest.run(0, names) == dict.fromkeys(names)


@pytest.mark.parametrize(
    ("capability", "dtype", "quantized", "name", "reason"),
    [
        (86, torch.float16, (), "mma", ""),
        (86, torch.bfloat16, (torch.int8,), "mma", ""),
        (86, torch.float16, (torch.int8, FP8), "torch", "sm_89"),
        (89, torch.float16, (FP8,), "mma", ""),
        (75, torch.float16, (), "torch", "sm_80"),
        (89, torch.float32, (), "torch", "torch.float32"),
    ],
)
def test_the_ops_say_what_runs(monkeypatch, capability, dtype, quantized, name, reason):
    if missing := halo_emulation.unavailable():
        pytest.skip(missing)
    monkeypatch.delenv("HALO_BACKEND", raising=False)
    with halo_emulation.plug_in(capability) as card, monkeypatch.context() as patch:
        halo_emulation.skip_first_use(patch, card)
        ops = select_tokens(CPU, dtype, quantized)
        assert ops.name == name and reason in ops.reason and bool(reason) == bool(ops.reason)
        assert bool(ops.transient_bytes) == (name == "torch")
        assert ("mma 128x" in ops.describe()["linear"]) == bool(quantized)
