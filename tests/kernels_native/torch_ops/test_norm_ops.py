"""The norm ops on every back end, against torch in fp64."""

import pytest
import torch
import torch.nn.functional as F
from halo_support.tensors import (
    assert_only_view_written,
    assert_rounded,
    channels_last,
    poisoned_window,
)

from comfy_halo.kernels_native import group_norm_silu_pad3d, group_norm_stats3d, rms_norm_silu_pad3d

HALF, BFLOAT = torch.float16, torch.bfloat16
BORDERS = {"reflect": {}, "constant": {"zero_pad": True}, "replicate": {"replicate_pad": True}}

# The two tensor-core back ends share these kernels.
pytestmark = pytest.mark.parametrize(
    "backend", ["torch", "emulated", pytest.param("mma", marks=pytest.mark.gpu)], indirect=True
)


def _exact(op, x, weight, bias, pad=(0,) * 5, mode="constant", silu=True):
    frames = x.double().transpose(1, 2).flatten(0, 1)
    if weight is not None:
        if op is group_norm_silu_pad3d:
            frames = F.group_norm(frames, 32, eps=1e-6)
        else:
            frames = frames / (frames.square().mean(1, keepdim=True) + 1e-6).sqrt()
        frames = frames * weight.double().view(-1, 1, 1) + bias.double().view(-1, 1, 1)
    frames = F.pad(F.silu(frames) if silu else frames, pad[:4], mode)
    return F.pad(frames.unflatten(0, (len(x), -1)).transpose(1, 2), (0, 0, 0, 0, pad[4], 0))


def _affine(channels, device):
    return 1 + torch.randn(channels, device=device) / 4, torch.randn(channels, device=device).half()


@pytest.mark.parametrize("op", [group_norm_silu_pad3d, rms_norm_silu_pad3d])
@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize("channels", [32, 96, 128, 160, 384, 512, 2048])
def test_widths(device, op, dtype, channels):
    x = channels_last(1, channels, 2, 35, 23, dtype=dtype, device=device) * 3 + 1
    weight, bias = _affine(channels, device)
    assert_rounded(op(x, weight, bias), _exact(op, x, weight, bias))


@pytest.mark.parametrize("op", [group_norm_silu_pad3d, rms_norm_silu_pad3d])
@pytest.mark.parametrize("mode", BORDERS)
@pytest.mark.parametrize("silu", [True, False])
def test_padding_into_a_view(device, op, mode, silu):
    x = poisoned_window((2, 64, 27, 7, 9), HALF, device)[1].normal_()
    (weight, bias), pad = _affine(64, device), (1, 2, 3, 0, 2)
    exact = _exact(op, x, weight, bias, pad, mode, silu)
    whole, out = poisoned_window(exact.shape, BFLOAT, device)
    assert op(x, weight, bias, pad=pad, silu=silu, out=out, **BORDERS[mode]) is out
    assert_only_view_written(whole, out)
    assert_rounded(out, exact)


@pytest.mark.parametrize("channels", [8, 16, 40, 200, 264, 640, 1024, 2040])
def test_rms_at_widths_that_do_not_fill_their_lanes(device, channels):
    x = channels_last(1, channels, 2, 5, 71, dtype=HALF, device=device) + 1
    (weight, bias), pad = _affine(channels, device), (2, 1, 1, 0, 0)
    exact = _exact(rms_norm_silu_pad3d, x, weight, bias, pad, "reflect")
    whole, out = poisoned_window(exact.shape, HALF, device)
    rms_norm_silu_pad3d(x, weight, bias, pad=pad, out=out)
    assert_only_view_written(whole, out)
    assert_rounded(out, exact)


def test_no_weight_only_pads(device):
    x = channels_last(1, 24, 2, 5, 6, dtype=BFLOAT, device=device)
    padded = group_norm_silu_pad3d(x, pad=(1, 1, 1, 1, 1), silu=False)
    assert torch.equal(padded.double(), _exact(None, x, None, None, (1,) * 5, "reflect", False))


def test_a_strip_uses_its_frames_statistics(device):
    x = channels_last(2, 128, 2, 40, 9, dtype=HALF, device=device)
    x *= torch.arange(1, 41, device=device).view(-1, 1)
    weight, bias = _affine(128, device)
    strip = group_norm_silu_pad3d(x[:, :, :, 7:12], weight, bias, stats=group_norm_stats3d(x))
    assert_rounded(strip, _exact(group_norm_silu_pad3d, x, weight, bias)[:, :, :, 7:12])


@pytest.mark.parametrize("channels", [96, 128])
def test_statistics_survive_a_large_mean(device, channels):
    x = channels_last(1, channels, 2, 90, 160, dtype=HALF, device=device) + 200
    groups = x.double().transpose(1, 2).reshape(2, 32, -1)
    exact = torch.stack((groups.mean(2), (groups.var(2, correction=0) + 1e-6).rsqrt()), dim=2)
    stats = group_norm_stats3d(x)
    torch.testing.assert_close(stats.double(), exact, rtol=2e-3, atol=0)
    assert torch.equal(stats, group_norm_stats3d(x))


def test_in_place(device):
    x = channels_last(1, 96, 2, 9, 50, dtype=HALF, device=device)
    weight, bias = _affine(96, device)
    exact = _exact(rms_norm_silu_pad3d, x, weight, bias)
    assert_rounded(rms_norm_silu_pad3d(x, weight, bias, out=x), exact)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (lambda x: {"num_groups": 5}, ValueError, "num_groups"),
        (lambda x: {"pad": (1, 1, 1, 1)}, ValueError, "pad must"),
        (lambda x: {"pad": (4, 0, 0, 0, 0)}, ValueError, "too wide to reflect"),
        (lambda x: {"weight": x.new_ones(3)}, ValueError, "weight must"),
        (lambda x: {"stats": x.new_ones(1, 32, 2).float()}, ValueError, "stats must"),
        (lambda x: {"bias": x.new_ones(3, 32)}, ValueError, "bias must"),
        (lambda x: {"out": x}, ValueError, "out must have shape"),
        (lambda x: {"zero_pad": True, "replicate_pad": True}, ValueError, "zero_pad"),
    ],
)
def test_bad_arguments_are_named(device, change, error, named):
    x = channels_last(1, 32, 3, 4, 4, dtype=HALF, device=device)
    with pytest.raises(error, match=named):
        group_norm_silu_pad3d(**{"x": x[:, :, 1:], "weight": x.new_ones(32)} | change(x))


def test_registration(device):
    x = channels_last(1, 32, 2, 4, 4, dtype=HALF, device=device)
    weight, pad = x.new_ones(32), [1, 1, 1, 1, 2]
    for name, arguments in {
        "group_norm_silu_pad3d": (x, weight, None, 32, 1e-6, pad, True, "zero", None),
        "rms_norm_silu_pad3d": (x, weight, None, 1e-6, pad, True, "reflect"),
        "group_norm_stats3d": (x, 32, 1e-6),
    }.items():
        op, mutating = getattr(torch.ops.halo, name), getattr(torch.ops.halo, name + "_out")
        outcomes = torch.library.opcheck(op.default, arguments)
        outcomes |= torch.library.opcheck(mutating.default, (*arguments, op(*arguments)))
        assert set(outcomes.values()) == {"SUCCESS"}
