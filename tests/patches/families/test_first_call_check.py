"""The first-call check passes only what it has compared, and remembers only that."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from comfy.model_management import InterruptProcessingException
from halo_support import FAMILIES, seeded_vae

from comfy_halo.engine.ir.target import Target
from comfy_halo.kernels_native.dispatch.backend import Backend
from comfy_halo.patches.vae import parity_check, probes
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
    place = (type(model), "decode") if side == "ComfyUI" else (probes, "run")
    return mock.patch.object(*place, side_effect=error)


@pytest.mark.parametrize("side", ["ComfyUI", "Halo"])
def test_an_error_is_not_remembered(model, check, side):
    for error in (torch.OutOfMemoryError("CUDA out of memory"), InterruptProcessingException()):
        with _failing(side, model, error), pytest.raises(type(error)):
            check()
    with _failing(side, model, RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")):
        assert check().startswith(f"{side}'s decode failed on a test clip (CUBLAS")
    assert check() is None
    with _failing("Halo", model, AssertionError("a verdict is kept")):
        assert check() is None


def test_nothing_that_is_not_finite_passes(model, check):
    with mock.patch.object(probes, "run", return_value=True):  # which writes nothing
        assert check() == "Halo's decode of a test clip is not finite"
    with mock.patch.object(type(model), "decode", return_value=torch.full((1,), torch.nan)):
        assert "ComfyUI's decode of a test clip is not finite" in check()
    assert check() is None


def test_an_overflow_is_checked_again_on_the_safest_target(model, check, monkeypatch):
    norm = model.decoder.head[0]
    gain = torch.nn.Parameter(norm.gamma * 1e6, requires_grad=False)
    monkeypatch.setitem(norm._parameters, "gamma", gain)
    with mock.patch.object(probes, "run", wraps=probes.run) as run:
        assert check(replace(TARGET, narrow=torch.float16)) is None
    assert [call.args[0].target.narrow for call in run.mock_calls] == [torch.float16, torch.float32]


@pytest.mark.parametrize("family", ["wan21", "seedvr2", "ltx", "flux2", "cogvideox", "mochi"])
def test_stock_is_widened_to_fp32_and_left_as_it_was(narrow, family):
    dim, dtype = {"wan21": 8, "ltx": 16}.get(family, 32), FAMILIES[family].dtype
    model = seeded_vae(family, dim=dim, dtype=dtype, device="cpu").first_stage_model
    probe = probes.picture_like(network_of(model, "decode").probe).to(dtype)
    exact = probes.on_stock(narrow(family).first_stage_model, "decode", probe.float())
    widened = probes.on_stock_in_fp32(model, "decode", probe)
    # SeedVR2 rounds to its weights' dtype once, between two layers.
    assert (widened - exact).norm() < (5e-4 if family == "seedvr2" else 2e-5) * exact.norm()
    assert {weight.dtype for weight in model.parameters()} == {dtype}


@pytest.mark.usefixtures("as_comfyuis_own")
@pytest.mark.parametrize(
    ("in_bf16", "in_fp32", "in_halo", "words"),
    [
        (1.2, 1.0, 1.0, None),
        (1.1, 1.1, 1.0, "differs from ComfyUI's by 9% in fp32"),
        (1.0, 1.0, 1.2, "is 20% from fp32"),
    ],
    ids=["stock rounds badly", "stock computes something else", "Halo rounds badly"],
)
def test_results_that_differ_are_judged_against_fp32(monkeypatch, in_bf16, in_fp32, in_halo, words):
    model = seeded_vae("wan21", dim=8, dtype=torch.bfloat16, device="cpu").first_stage_model
    decode, on_engine = type(model).decode, probes.on_engine

    def theirs(model, z):
        return decode(model, z) * (in_fp32 if z.dtype == torch.float32 else in_bf16)

    def ours(model, network, z, *more):
        return on_engine(model, network, z, *more) * (1 if z.dtype == torch.float32 else in_halo)

    monkeypatch.setattr(type(model), "decode", theirs)
    monkeypatch.setattr(probes, "on_engine", ours)
    network = replace(network_of(model, "decode"), probe=(16, 1, 2, 2))
    target = Target(Backend("torch"), torch.bfloat16, torch.bfloat16)
    reason = parity_check.disagreement(model, "decode", network, target, torch.device("cpu"))
    assert words in reason if words else reason is None
