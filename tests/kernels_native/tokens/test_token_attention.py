"""Multi-head attention against fp64, and the choice among torch's back ends."""

import pytest
import torch
from halo_support.tensors import assert_only_view_written, assert_rounded

from comfy_halo.kernels_native.log import warn_once
from comfy_halo.kernels_native.tokens import attention

# The emulated card would only repeat the torch back end's cases.
pytestmark = pytest.mark.no_emulation


def assert_attended(out, q, k, v, scale=None):
    scores = torch.einsum("bqhc,bkhc->bhqk", q.double(), k.double())
    weights = (scores * (scale or q.shape[3] ** -0.5)).softmax(3)
    exact = torch.einsum("bhqk,bkhc->bqhc", weights, v.double())
    # Each of the softmax's weights is rounded to 16 bits, and so is the result.
    allowed = torch.einsum("bhqk,bkhc->bqhc", weights, v.double().abs()) * torch.finfo(q.dtype).eps
    assert ((out - exact).abs() <= 1.1 * allowed + 1e-6).all()
    assert_rounded(out, exact, noise=4 * torch.finfo(q.dtype).eps)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "scale"),
    [(261, 261, 64, None), (1, 128, 64, 0.5), (193, 33, 64, None), (37, 70, 128, 0.05)],
)
def test_interleaved_heads(ops, poisoned, device, dtype, queries, keys, width, scale):
    q, k, v = torch.randn(2, max(queries, keys), 3, 3, width, device=device).to(dtype).unbind(3)
    q, k, v = q[:, :queries], k[:, :keys], v[:, :keys]
    whole, out = poisoned(2 * queries, 3 * width)
    ops.attention(q, k, v, out.view(q.shape), scale=scale)
    assert_only_view_written(whole, out)
    assert_attended(out.view(q.shape), q, k, v, scale)


@pytest.mark.gpu
def test_more_tiles_than_a_wave_in_place(ops, device, dtype):
    q, k, v = torch.randn(2, 1797, 3, 16, 64, device=device).to(dtype).unbind(2)
    before = q.clone()
    ops.attention(q, k, v, q)
    assert_attended(q, before, k, v)


def test_what_is_not_finite_can_be_replaced(ops, device, dtype):
    q, k, v = torch.randn(3, 1, 261, 2, 64, device=device).to(dtype)
    v[0, 5, 0, 7], v[0, 9, 1, 3] = torch.nan, -torch.inf
    plain, finite = torch.empty_like(q), torch.empty_like(q)
    ops.attention(q, k, v, plain)
    ops.attention(q, k, v, finite, finite=True)
    assert plain[0, :, 0, 7].isnan().all() and not plain[0, :, 1, 3].isfinite().any()
    assert torch.equal(finite, plain.nan_to_num(0))


@pytest.fixture
def card(monkeypatch, kernel_cache):
    """Each of torch's back ends takes some seconds, or is "absent" or "wrong"."""
    behaviour, sdpa, cuda = {}, attention._sdpa, torch.backends.cuda

    def current():
        if cuda.cudnn_sdp_enabled():
            return behaviour["cuDNN"]
        return behaviour["flash" if cuda.flash_sdp_enabled() else "memory-efficient"]

    def on_card(*arguments):
        if (does := current()) == "absent":
            raise RuntimeError("No available kernel")
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            return sdpa(*arguments) + (does == "wrong")

    monkeypatch.setattr(attention, "_sdpa", on_card)
    monkeypatch.setattr(attention, "_rankings", {})
    monkeypatch.setattr(attention, "best_seconds", lambda work, device: current())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    warn_once.cache_clear()
    return behaviour


@pytest.mark.parametrize(
    ("cudnn", "flash", "ranking"),
    [
        (1, 2, ["cuDNN", "flash", "memory-efficient"]),
        (4, "absent", ["memory-efficient", "cuDNN"]),
        ("wrong", 2, ["flash", "memory-efficient"]),
    ],
)
def test_back_ends_are_ranked_once_and_remembered(card, caplog, cudnn, flash, ranking):
    q, k, v = torch.randn(3, 1, 20, 2, 16, device="cpu")
    card |= {"cuDNN": cudnn, "flash": flash, "memory-efficient": 3}
    assert attention._ranking(q, k, v, None) == ranking
    assert ("cuDNN attention is not used" in caplog.text) == (cudnn == "wrong")
    assert ranking[0] in attention.describe_sdpa(q.device)
    card.clear()
    attention._rankings.clear()
    assert attention._ranking(q, k, v, None) == ranking


def test_values_that_show_nothing_decide_nothing(card):
    q, k, v = torch.randn(3, 1, 20, 2, 16, device="cpu")
    card |= {"cuDNN": 1, "flash": 2, "memory-efficient": 3}
    for useless in (v * 0, v * torch.nan):
        assert "cuDNN" not in attention._ranking(q, k, useless, None)
    assert attention._ranking(q, k, v, None)[0] == "cuDNN"
