"""The narrow feed-forward against float64 torch."""

import pytest
import torch
import torch.nn.functional as F

from comfy_halo.kernels_native import window
from comfy_halo.kernels_native.window import FeedForwardJob

FP16, BF16 = torch.float16, torch.bfloat16


def exact(job):
    x, gain, gate, up, down = (each.cpu().double() for each in job[:5])
    normed = x * (x.square().mean(1, keepdim=True) + job.eps).rsqrt() * gain
    if job.scale is not None:
        normed = normed * (1 + job.scale.cpu().double())
    if job.shift is not None:
        normed = normed + job.shift.cpu().double()
    return x + (F.silu(normed @ gate.T) * (normed @ up.T)) @ down.T


def draw(x, hidden):
    width = x.shape[1]
    gate, up = (torch.randn(hidden, 2 * width) / width**0.5).to(x).chunk(2, 1)
    down = (torch.randn(width, hidden + 8) / hidden**0.5).to(x)[:, 8:]
    return FeedForwardJob(x, (1 + 0.2 * torch.randn(width)).to(x), gate, up.clone(), down, 1e-4)


@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "dtype", "modulation"),
    [
        (141, 256, 1024, BF16, {"scale": BF16, "shift": BF16}),
        (265, 256, 96, FP16, {}),
        (1, 256, 32, BF16, {"shift": torch.float32}),
        (16, 256, 64, FP16, {"scale": torch.float32}),
        (5, 64, 48, FP16, {"scale": FP16, "shift": FP16}),
    ],
    ids=str,
)
def test_it_adds_to_its_tokens_alone(backend, device, tokens, width, hidden, dtype, modulation):
    guarded = torch.full((tokens + 2, width + 16), torch.nan, dtype=dtype, device=device)
    x = guarded[1:-1, 8:-8]
    x.copy_(torch.randn(tokens, width) * torch.logspace(-2.5, 2.5, tokens)[:, None])
    vectors = {name: (0.3 * torch.randn(width)).to(device, to) for name, to in modulation.items()}
    job = draw(x, hidden)._replace(**vectors)
    wanted = exact(job)
    window.feed_forward(backend, job)
    error = (x.cpu().double() - wanted).abs() / wanted.abs().amax(1, keepdim=True)
    assert error.max() < 2 * torch.finfo(dtype).eps
    assert guarded.isfinite().sum() == x.numel()


def test_weights_of_another_shape_are_refused():
    job = draw(torch.zeros(4, 256), 64)
    with pytest.raises(ValueError, match="must all be 64 x 256"):
        window.feed_forward("mma", job._replace(down=job.down.T))
    with pytest.raises(ValueError, match="256 contiguous values"):
        window.feed_forward("mma", job._replace(shift=torch.zeros(128)))
