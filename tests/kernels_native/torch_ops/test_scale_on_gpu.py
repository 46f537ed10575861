"""Streams, and tensors past 2^31 bytes and 2^31 elements."""

import pytest
import torch
import torch.nn.functional as F
from halo_support.tensors import assert_rounded, channels_last

from comfy_halo.kernels_native import conv3d, group_norm_silu_pad3d, rms_norm_silu_pad3d

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["wgmma", "mma"], indirect=True)]
HALF = torch.float16


def test_work_follows_the_current_stream(device):
    source = channels_last(1, 64, 3, 40, 40, dtype=HALF, device=device)
    weight, gain = torch.randn(64, 64, 3, 3, 3, device=device).half() / 40, source.new_ones(64)
    expected = conv3d(group_norm_silu_pad3d(source, gain), weight)
    x = torch.full_like(source, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the NaN
        x.copy_(source)
        result = conv3d(group_norm_silu_pad3d(x, gain), weight)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@pytest.mark.parametrize("shape", [(1, 128, 1, 4200, 4200), (1, 128, 20, 1000, 1000)])
def test_past_two_to_the_31_elements(device, shape):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free VRAM")
    x = channels_last(*shape, dtype=HALF, device=device)
    assert x.numel() > 2**31
    weight, gain = torch.randn(128, 128, 1, 3, 3, device=device).half() / 34, x.new_ones(128)
    out = torch.full_like(x, torch.nan)
    corner = (slice(None), slice(None), slice(-1, None), slice(-20, None))
    last = x[corner].double()

    conv3d(x, weight, residual=x, out=out, padding=(1, 1, 1, 1))
    exact = F.conv3d(last, weight.double(), padding=(0, 1, 1)) + last
    assert_rounded(out[corner][:, :, :, 1:], exact[:, :, :, 1:], 3e-4)
    assert not out.sum(dtype=torch.float32).isnan()

    rms_norm_silu_pad3d(x, gain, silu=False, out=out.fill_(torch.nan))
    assert_rounded(out[corner], last / (last.square().mean(1, keepdim=True) + 1e-6).sqrt())

    x[corner] += 50
    group_norm_silu_pad3d(x, gain, silu=False, out=out.fill_(torch.nan))
    exact = F.group_norm(x[:, :4, -1].double(), 1, eps=1e-6)
    assert_rounded(out[:, :4, -1], exact)
    del x, out, exact
    torch.cuda.empty_cache()
