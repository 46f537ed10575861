"""The convolution and norm ops take what comfy-kitchen's ops of the same name take.

The oracle is torch in fp64. comfy-kitchen is a second one, where its installed version has the op.
"""

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from halo_support.tensors import assert_rounded, channels_last

from comfy_halo.kernels_native import fp16_conv3d, group_norm_silu_pad3d, group_norm_stats3d
from comfy_halo.kernels_native.log import warn_once

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def fresh_notices():
    warn_once.cache_clear()


def check(op, arguments, exact, noise):
    """``exact`` is the answer for ``arguments``, which hold ``x`` and perhaps ``out``."""
    if hasattr(comfy_kitchen, op.__name__):
        copies = {k: v.cpu().clone() if torch.is_tensor(v) else v for k, v in arguments.items()}
        with comfy_kitchen.use_backend("eager"):
            theirs = getattr(comfy_kitchen, op.__name__)(**copies)
        torch.testing.assert_close(theirs.double(), exact.cpu(), rtol=0.03, atol=0.05)
    result = op(**arguments)
    assert result is arguments.get("out", result)
    assert result.dtype == arguments["x"].dtype
    assert_rounded(result, exact, noise)
    return result


def conv_case(device, dtype=FP16):
    weight = torch.randn(16, 8, 3, 3, 3, device=device) / 15
    return {
        "x": channels_last(2, 8, 3, 6, 7, dtype=dtype, device=device),
        "weight": weight.to(dtype),
        "bias": torch.randn(16, device=device, dtype=dtype),
    }


def exact_conv(x, weight, bias=None, residual=None, stride=1, out=None):
    result = F.conv3d(x.double(), weight.double(), None if bias is None else bias.double(), stride)
    return result if residual is None else result + residual.to(result)


def check_conv(arguments, rounded_twice=False):
    # On a GPU, sums may be fp16 or TF32, and cuDNN rounds before the bias is added.
    loose = arguments["x"].is_cuda or rounded_twice
    return check(fp16_conv3d, arguments, exact_conv(**arguments), 1e-2 if loose else 2e-5)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize("stride", [1, (2,), (1, 2, 2)], ids=str)
def test_conv_dtypes_and_strides(device, dtype, stride):
    result = check_conv(conv_case(device, dtype) | {"stride": stride})
    assert result.is_contiguous(memory_format=torch.channels_last_3d)


def test_one_channel_into_one_strided_column():
    x, weight = torch.randn(1, 1, 5, 9, 5), torch.randn(8, 1, 5, 5, 5)
    check_conv({"x": x, "weight": weight, "stride": (2, 1, 3)})


@pytest.mark.parametrize("shape", [(), (5,), (16, 1, 1, 1), (1, 16, 1, 4, 5), (2, 1, 1, 4, 1)])
def test_a_conv_residual_broadcasts(device, shape):
    residual = torch.randn(shape, dtype=FP16, device=device if shape else "cpu")
    check_conv(conv_case(device) | {"residual": residual})


def test_a_residual_larger_than_the_convolution(device, caplog):
    residual = torch.randn(1, 16, 3, 4, 5, dtype=FP16, device=device)
    for _ in range(2):
        check_conv(conv_case(device) | {"residual": residual}, rounded_twice=True)
    assert caplog.text.count("larger than the convolution") == 1


def test_conv_into_an_ncdhw_out(device):
    out = torch.full((2, 16, 1, 4, 5), torch.nan, dtype=FP16, device=device)
    check_conv(conv_case(device) | {"out": out, "residual": torch.randn_like(out)})
    check_conv(conv_case(device) | {"out": out, "residual": out})


@pytest.mark.parametrize("name", ["x", "residual"])
def test_conv_into_an_out_that_overlaps_an_input(device, name, caplog):
    both = channels_last(1, 8, 5, 6, 6, dtype=FP16, device=device)
    weight = torch.randn(8, 8, 1, 1, 1, dtype=FP16, device=device) / 3
    arguments = {"x": both[:, :, 1:].clone(), "weight": weight, "out": both[:, :, 1:]}
    check_conv(arguments | {name: both[:, :, :4]})
    assert caplog.text.count(f"copies out, which overlaps {name}") == 1


def test_autocast_does_not_change_a_convolution(device):
    arguments = conv_case(device, FP32)
    plain = fp16_conv3d(**arguments)
    with torch.autocast(device.type, BF16):
        assert_rounded(fp16_conv3d(**arguments), plain.double())


def exact_norm(x, weight=None, bias=None, num_groups=32, pad=(0,) * 5, stats=None, out=None):
    frames = x.double().transpose(1, 2).flatten(0, 1)

    def affine(values):
        values = values.flatten() if values.dim() > 2 else values
        return values.to(frames).expand(frames.shape[:2])[..., None, None]

    if weight is not None:
        if stats is None:
            frames = F.group_norm(frames, num_groups, eps=1e-6)
        else:
            mean, scale = stats.double().repeat_interleave(x.shape[1] // num_groups, 1).unbind(2)
            frames = (frames - affine(mean)) * affine(scale)
        frames = frames * affine(weight) + (0 if bias is None else affine(bias))
    frames = F.pad(F.silu(frames), pad[:4], "reflect")
    return F.pad(frames.unflatten(0, (len(x), -1)).transpose(1, 2), (0, 0, 0, 0, pad[4], 0))


def norm_case(device, channels=16, dtype=FP16):
    weight, bias = torch.randn(2, channels, device=device)
    x = channels_last(2, channels, 2, 5, 6, dtype=dtype, device=device)
    return {"x": x, "weight": weight, "bias": bias, "num_groups": 4}


def check_norm(arguments):
    return check(group_norm_silu_pad3d, arguments, exact_norm(**arguments), 2e-5)


@pytest.mark.parametrize(("channels", "dtype"), [(16, FP16), (16, BF16), (16, FP32), (12, FP16)])
def test_a_norm_from_and_into_ncdhw(device, channels, dtype, caplog):
    arguments = norm_case(device, channels, dtype)
    out = torch.full((2, channels, 4, 6, 9), torch.nan, dtype=dtype, device=device)
    check_norm(arguments | {"x": arguments["x"].contiguous(), "pad": (1, 2, 0, 1, 2), "out": out})
    has_no_kernel = dtype == FP32 or channels == 12
    assert ("runs on torch" in caplog.text) == (device.type == "cuda" and has_no_kernel)


def test_statistics_of_ncdhw(device):
    x = torch.randn(2, 16, 2, 5, 6, dtype=FP16, device=device) + 1
    variance, mean = torch.var_mean(x.double().transpose(1, 2).reshape(4, 4, -1), 2, correction=0)
    exact = torch.stack((mean, (variance + 1e-6).rsqrt()), dim=2)
    assert_rounded(group_norm_stats3d(x, 4), exact, 1e-4)


def test_a_norm_into_an_out_that_overlaps_x(device, caplog):
    both = channels_last(1, 16, 4, 5, 6, dtype=FP16, device=device)
    check_norm(norm_case(device) | {"x": both[:, :, :3], "pad": (0, 0, 0, 0, 1), "out": both})
    assert caplog.text.count("copies out, which overlaps x") == 1


@pytest.mark.parametrize("shape", [(), (1,), (1, 16), (4, 1), (4, 16)])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_an_affine_broadcasts_over_frames_and_channels(device, name, shape):
    stats = torch.rand(2, 4, 4, device=device, dtype=FP16).permute(1, 2, 0)
    check_norm(norm_case(device) | {name: torch.randn(shape, device=device), "stats": stats})


def test_an_affine_of_one_value_a_channel_may_have_any_shape(device):
    arguments = norm_case(device)
    arguments["weight"] = arguments["weight"].view(16, 1, 1, 1)
    assert_rounded(group_norm_silu_pad3d(**arguments), exact_norm(**arguments))


def test_without_a_weight_the_other_norm_arguments_are_ignored(device):
    unused = torch.ones(3, device=device)
    check_norm({"x": norm_case(device)["x"], "bias": unused, "stats": unused, "num_groups": 5})


def test_a_strip_of_no_rows_is_all_padding(device):
    x = torch.empty(1, 8, 2, 0, 6, dtype=FP16, device=device)
    out = torch.full((1, 8, 3, 1, 8), torch.nan, dtype=FP16, device=device)
    assert not group_norm_silu_pad3d(x, pad=(1, 1, 1, 0, 1), zero_pad=True, out=out).any()
    assert group_norm_stats3d(x, 4).isnan().all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, dynamic):
    def block(x, weight, bias, residual, gain):
        y = fp16_conv3d(x, weight, bias, residual)
        out = torch.empty(y.shape, dtype=y.dtype, device=y.device)
        stats = group_norm_stats3d(y, 4).half()
        return y, group_norm_silu_pad3d(y, gain, num_groups=4, out=out, stats=stats)

    arguments = conv_case(device, BF16) | {
        "residual": torch.randn(16, 3, 1, 1, dtype=BF16, device=device),
        "gain": torch.randn(1, 16, device=device),
    }
    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(compiled(**arguments), block(**arguments), rtol=0, atol=0)
