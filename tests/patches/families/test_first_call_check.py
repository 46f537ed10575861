"""The first-call check passes only what it has compared, and remembers only that."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from comfy.model_management import InterruptProcessingException

from comfy_halo.engine.ir.target import Target
from comfy_halo.kernels_native.dispatch.backend import Backend
from comfy_halo.patches.vae import parity_check
from comfy_halo.patches.vae.reading import network_of

TARGET = Target(Backend("torch"), torch.float32, torch.float32)


@pytest.fixture
def model(narrow):
    return narrow("wan21").first_stage_model


@pytest.fixture
def check(model):
    network = replace(network_of(model, "decode"), probe=(16, 1, 2, 2))
    return lambda target=TARGET: parity_check.disagreement(
        model, "decode", network, target, torch.device("cpu")
    )


def _failing(side, model, error):
    place = (type(model), "decode") if side == "ComfyUI" else (parity_check, "run")
    return mock.patch.object(*place, side_effect=error)


@pytest.mark.parametrize("side", ["ComfyUI", "Halo"])
def test_an_error_is_not_remembered(model, check, side):
    for error in (torch.OutOfMemoryError("CUDA out of memory"), InterruptProcessingException()):
        with _failing(side, model, error), pytest.raises(type(error)):
            check()
    with _failing(side, model, RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")):
        assert check().startswith(f"{side}'s decode failed on a test clip (CUBLAS")
    assert check() is None
    with _failing(side, model, AssertionError("a verdict is kept")):
        assert check() is None


def test_nothing_that_is_not_finite_passes(model, check):
    with mock.patch.object(parity_check, "run", return_value=True):  # which writes nothing
        assert check() == "Halo's decode of a test clip is not finite"
    with mock.patch.object(type(model), "decode", return_value=torch.full((1,), torch.nan)):
        assert "ComfyUI's decode of a test clip is not finite" in check()
    assert check() is None


def test_an_overflow_is_checked_again_on_the_safest_target(model, check, monkeypatch):
    norm = model.decoder.head[0]
    monkeypatch.setattr(norm, "gamma", torch.nn.Parameter(norm.gamma * 1e6, requires_grad=False))
    with mock.patch.object(parity_check, "run", wraps=parity_check.run) as run:
        assert check(replace(TARGET, narrow=torch.float16)) is None
    assert [call.args[0].target.narrow for call in run.mock_calls] == [torch.float16, torch.float32]
