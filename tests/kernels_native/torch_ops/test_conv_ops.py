"""conv3d on every back end, against torch in fp64."""

import pytest
import torch
import torch.nn.functional as F
from halo_support.tensors import (
    assert_only_view_written,
    assert_rounded,
    channels_last,
    poisoned_window,
)

from comfy_halo.kernels_native import conv3d, fp16_conv3d

HALF, BFLOAT = torch.float16, torch.bfloat16
SAME, NONE, TRAILING = (1, 1, 1, 1), (0, 0, 0, 0), (0, 1, 0, 1)
# The tensor cores cut their fp32 sums off rather than round them.
NOISE = 3e-4


def _layer(channels, out_channels, kernel, dtype, device):
    weight = torch.randn(out_channels, channels, *kernel, device=device)
    return (weight / weight[0].numel() ** 0.5).to(dtype), torch.randn(out_channels, device=device)


def _exact(x, weight, bias=None, stride=1, padding=NONE):
    bias = None if bias is None else bias.double()
    return F.conv3d(F.pad(x.double(), padding), weight.double(), bias, stride)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize(
    ("channels", "out_channels", "kernel", "stride", "padding"),
    [
        *[(width, width, (3, 3, 3), 1, SAME) for width in (96, 128, 192, 256, 384, 512)],
        (3, 96, (3, 3, 3), 1, SAME),
        (16, 384, (3, 3, 3), 1, SAME),
        (128, 3, (3, 3, 3), 1, SAME),
        (512, 32, (3, 3, 3), 1, NONE),
        (160, 40, (2, 2, 2), 1, (1, 0, 0, 1)),
        (192, 384, (1, 1, 1), 1, NONE),
        (384, 768, (3, 1, 1), 1, NONE),
        (192, 192, (3, 1, 1), (2, 1, 1), NONE),
        (96, 96, (1, 3, 3), (1, 2, 2), TRAILING),
        (256, 256, (3, 3, 3), 2, TRAILING),
        (64, 64, (3, 3, 3), (1, 2, 1), SAME),
        (64, 64, (1, 1, 1), 2, NONE),
    ],
)
def test_layers(device, dtype, channels, out_channels, kernel, stride, padding):
    size = (27, 35) if device.type == "cuda" else (5, 6)
    x = channels_last(1, channels, 5, *size, dtype=dtype, device=device)
    weight, bias = _layer(channels, out_channels, kernel, dtype, device)
    result = conv3d(x, weight, bias, stride=stride, padding=padding)
    assert result.dtype == dtype and result.stride(1) == 1
    assert_rounded(result, _exact(x, weight, bias, stride, padding), NOISE)


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 1), (8, 16), (16, 17), (25, 15), (49, 33)])
def test_ragged_tiles_and_borders(device, size):
    x = channels_last(1, 32, 3, *size, dtype=HALF, device=device)
    weight, _ = _layer(32, 96, (3, 3, 3), HALF, device)
    assert_rounded(conv3d(x, weight, padding=SAME), _exact(x, weight, padding=SAME), NOISE)


@pytest.mark.pairwise
@pytest.mark.parametrize("operand", [HALF, BFLOAT])
@pytest.mark.parametrize("added", [HALF, BFLOAT])
@pytest.mark.parametrize("stored", [HALF, BFLOAT])
def test_views_of_larger_tensors_in_independent_dtypes(device, operand, added, stored, caplog):
    def window(shape, dtype):
        return poisoned_window(shape, dtype, device)[1].normal_()

    x, (weight, bias) = (
        window((2, 40, 12, 19, 21), operand),
        _layer(40, 72, (3, 3, 3), operand, device),
    )
    exact = _exact(x, weight, bias, padding=SAME)
    residual = window(exact.shape, added)
    whole, out = poisoned_window(exact.shape, stored, device)
    assert conv3d(x, weight, bias, residual, out=out, padding=SAME) is out
    assert_only_view_written(whole, out)
    assert_rounded(out, exact + residual.double(), NOISE)
    assert "copies" not in caplog.text


def test_residual_in_place_and_output_beside_the_input(device):
    both = channels_last(2, 32, 8, 9, 10, dtype=HALF, device=device)
    x, out = both[:, :, :5], both[:, :, 5:]
    weight, _ = _layer(32, 32, (3, 3, 3), HALF, device)
    exact = _exact(x, weight, padding=SAME) + out.double()
    assert_rounded(conv3d(x, weight, residual=out, out=out, padding=SAME), exact, NOISE)


def test_channels_first_input_and_large_kernels_still_work(device):
    x = torch.randn(1, 8, 5, 9, 9, device=device).half()
    for kernel in ((3, 3, 3), (5, 5, 5)):
        weight, _ = _layer(8, 8, kernel, HALF, device)
        assert_rounded(conv3d(x, weight), _exact(x, weight), 2e-3)


def test_weights_of_very_different_sizes(device):
    x = channels_last(1, 32, 1, 9, 9, dtype=BFLOAT, device=device)
    weight, _ = _layer(32, 32, (1, 3, 3), BFLOAT, device)
    scales = 2.0 ** torch.arange(-64, 64, 4, device=device)
    scales[5] = 0
    result = conv3d(x, weight * scales.view(-1, 1, 1, 1, 1).bfloat16())
    assert not result[:, 5].any()
    exact = _exact(x, weight) * scales.ne(0).view(-1, 1, 1, 1)
    assert_rounded(result / scales.clamp(min=2.0**-64).view(-1, 1, 1, 1).bfloat16(), exact, NOISE)


def test_fp16_accumulation_does_not_grow_with_depth(device, monkeypatch):
    monkeypatch.setenv("HALO_FORCE_FP16_ACCUMULATE", "1")
    for channels in (32, 1024):
        x = channels_last(1, channels, 3, 9, 9, dtype=HALF, device=device)
        weight, bias = _layer(channels, 32, (3, 3, 3), HALF, device)
        assert_rounded(fp16_conv3d(x, weight, bias), _exact(x, weight, bias), 4e-3)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (lambda a: {"x": a["x"][0]}, ValueError, "x must"),
        (lambda a: {"x": a["x"].int()}, TypeError, "x must"),
        (lambda a: {"x": a["x"][:, :, :2]}, ValueError, "x, padded"),
        (lambda a: {"weight": a["weight"][:, :4]}, ValueError, "weight must"),
        (lambda a: {"weight": a["weight"].bfloat16()}, TypeError, "weight must"),
        (lambda a: {"bias": torch.zeros(3)}, ValueError, "bias must"),
        (lambda a: {"residual": a["x"]}, ValueError, "residual must"),
        (lambda a: {"residual": a["out"][None]}, ValueError, "residual must"),
        (lambda a: {"out": a["out"].int()}, TypeError, "out must"),
        (lambda a: {"stride": 0}, ValueError, "stride must"),
        (lambda a: {"padding": (1, 1)}, ValueError, "padding must"),
        (lambda a: {"out": a["out"][..., 1:]}, ValueError, "out must have"),
        (lambda a: {"out": a["out"][..., :1].expand_as(a["out"])}, ValueError, "overlaps itself"),
        (lambda a: {"out_dtype": BFLOAT}, TypeError, "out_dtype"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    options = {"dtype": HALF, "device": "cpu"}
    arguments = {
        "x": channels_last(1, 8, 4, 6, 6, **options),
        "weight": torch.zeros(8, 8, 3, 3, 3, dtype=HALF),
        "out": channels_last(1, 8, 2, 6, 6, **options),
        "padding": SAME,
    }
    before = arguments["out"].clone()
    with pytest.raises(error, match=named):
        conv3d(**arguments | change(arguments))
    assert torch.equal(arguments["out"], before)


@pytest.mark.gpu
def test_a_tensor_on_another_device_is_named():
    x = channels_last(1, 8, 1, 4, 4, dtype=HALF, device="cuda")
    with pytest.raises(ValueError, match="weight must be on cuda"):
        conv3d(x, torch.zeros(8, 8, 1, 1, 1, dtype=HALF))


def test_registration(device):
    x = channels_last(1, 8, 3, 5, 5, dtype=HALF, device=device)
    arguments = (x, *_layer(8, 16, (3, 3, 3), HALF, device), None, [1, 1, 1], list(SAME), False)
    out = channels_last(1, 16, 1, 5, 5, dtype=HALF, device=device)
    for op, last in ((torch.ops.halo.conv3d, BFLOAT), (torch.ops.halo.conv3d_out, out)):
        outcome = torch.library.opcheck(op.default, (*arguments, last))
        assert set(outcome.values()) == {"SUCCESS"}
