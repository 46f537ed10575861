"""Whatever goes wrong in the kernels, or in their test, a model samples as it does without Halo."""

from unittest import mock

import pytest
import torch
from halo_support.diffusion import patcher_of, seeded_block
from torch import nn

from comfy_halo.patches import patch_model
from comfy_halo.patches.model import forwards, patch
from comfy_halo.patches.records import StrictError

OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory")


def build(ops):
    return nn.Sequential(ops.Linear(256, 512), nn.GELU("tanh"), ops.Linear(512, 256))


@pytest.fixture
def block(monkeypatch):
    monkeypatch.setenv("HALO_BACKEND", "torch")
    with torch.inference_mode():
        yield seeded_block(build, "int8", torch.float32, "cpu")


def sampled(patcher, block):
    x = torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0))
    patcher.patch_model(load_weights=False)
    try:
        patcher.pre_run()
        result = block(x)
        patcher.cleanup()
    finally:
        patcher.unpatch_model(unpatch_weights=False)
    return result


@pytest.mark.plants_failure
@pytest.mark.parametrize(
    ("error", "reason"), [(OUT_OF_MEMORY, "memory ran out"), (KeyError("a bug"), "Halo failed")]
)
def test_stock_takes_over_for_one_sampling(block, monkeypatch, error, reason):
    stock, patched = sampled(patcher_of(block), block), patch_model(patcher_of(block))
    report = patched.get_attachment("halo")
    with monkeypatch.context() as broken:
        for name in ("feed_forward", "int8_linear"):
            broken.setattr(forwards, name, mock.Mock(side_effect=error))
        assert torch.equal(sampled(patched, block), stock)
        assert report.summary.startswith(f"2 layers: stock, because {reason}")
        broken.setenv("HALO_STRICT", "1")
        with pytest.raises(StrictError, match=reason):
            sampled(patched, block)
    sampled(patched, block)
    assert report.summary.startswith("2 layers: Halo")


@pytest.mark.parametrize(("times", "path"), [(1, "Halo"), (2, "stock, because memory ran out")])
def test_a_self_test_with_no_room_is_tried_again(block, monkeypatch, times, path):
    answers = [OUT_OF_MEMORY] * times + [patch.select(torch.device("cpu"))]
    monkeypatch.setattr(patch, "select", mock.Mock(side_effect=answers))
    with mock.patch("comfy.model_management.free_memory") as free_memory:
        report = patch_model(patcher_of(block)).get_attachment("halo")
    assert free_memory.call_count == 1 and report.summary.startswith(f"2 layers: {path}")
