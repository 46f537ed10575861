"""The token ops attend with fp16 sums when they are asked to, and a timing says when to ask."""

from dataclasses import replace

import pytest
import torch
from halo_support.attention import exact_attention, relative_error, seeded_qkv

from comfy_halo.kernels_native.tokens import fp16_attention_pays, fp16_timing, select_tokens

CPU, HALF = torch.device("cpu"), torch.float16


@pytest.mark.parametrize(("width", "is_taken"), [(64, True), (32, False)])
@pytest.mark.parametrize("is_asked", [False, True])
def test_fp16_sums_run_if_asked_and_possible(emulated_card, is_asked, width, is_taken):
    q, k, v = seeded_qkv("gaussian", 2, 40, 40, 3, HALF, "cpu", width)
    out = torch.full_like(q, torch.nan)
    replace(select_tokens(CPU, HALF), fp16_accumulate=is_asked).attention(q, k, v, out)
    assert relative_error(out, exact_attention(q, k, v)) < 0.002
    assert ("halo_attention_fp16_both_c64" in emulated_card.launched) == (is_asked and is_taken)


@pytest.mark.parametrize(("fp16_seconds", "pays"), [(0.6, True), (0.9, False)])
def test_they_must_win_clearly(emulated_card, kernel_cache, monkeypatch, fp16_seconds, pays):
    def seconds(work, device):
        emulated_card.launched.clear()
        work()
        return fp16_seconds if emulated_card.launched else 1

    for name, value in (("_TOKENS", 8), ("_CHANNELS", 64), ("best_seconds", seconds)):
        monkeypatch.setattr(fp16_timing, name, value)
    ops = select_tokens(CPU, HALF)
    assert fp16_attention_pays(ops, 64, room=0) is None
    assert fp16_attention_pays(ops, 64, room=2**30) is pays
    assert fp16_attention_pays(ops, 64, room=0) is pays
    assert fp16_attention_pays(ops, 32, room=2**30) is False
