"""What only the engine asks of norm and convolution: Winograd, skips and statistics."""

import pytest
import torch
import torch.nn.functional as F
from halo_support.tensors import assert_rounded

from comfy_halo.kernels_native.conv import winograd
from comfy_halo.kernels_native.conv.spec import ConvJob, Factors, Filter, FilterShape, FilterValues
from comfy_halo.kernels_native.dispatch.backend import Backend
from comfy_halo.kernels_native.norm import NORM, NormJob, NormShape

HALF, BFLOAT = torch.float16, torch.bfloat16


def _pack(config, values):
    size = config.packed_bytes
    packed = Filter(
        config, torch.full((size,), 255, dtype=torch.uint8, device=values.weight.device)
    )
    config.pack(values, packed.data)
    return packed


def _convolved(frames, weight):
    """[T, H, W, C] through a 3x3 convolution that keeps the size, in fp64."""
    result = F.conv3d(frames.double().permute(3, 0, 1, 2), weight.double(), padding=(0, 1, 1))
    return result.permute(1, 2, 3, 0)


@pytest.mark.parametrize(("m", "made"), [(1, 1), (2, 2), (4, 4), (4, 3), (4, 2)])
@pytest.mark.parametrize(("kind", "channels"), [("rms", 96), ("rms", 192), ("group", 128)])
@pytest.mark.parametrize("fp16_accumulate", [False, True])
def test_norm_and_convolution(backend, device, m, made, kind, channels, fp16_accumulate):
    if fp16_accumulate and backend != "mma":
        pytest.skip("only the mma.sync kernels accumulate in fp16")
    # Emulated, only the narrowest layer is worth more than one tile.
    on_cpu = (25, 18) if (backend, channels, made) == ("mma", 96, m) else (4, 5)
    ops = Backend(backend).select(NORM).kernels
    size = (29, 37) if device.type == "cuda" else on_cpu

    def random(*shape):
        return torch.randn(shape, device=device)

    def poison(*shape, dtype=HALF):
        return torch.full(shape, torch.nan, dtype=dtype, device=device)

    x, gain, shift = (random(made + 2, *size, channels) + 1).bfloat16(), *random(2, channels)
    groups = 32 if kind == "group" else 8
    norm, stats = (
        NormShape(kind, True, groups, 1e-6),
        poison(len(x), groups, 2, dtype=torch.float32),
    )
    ops.measure(norm, x.unbind(), stats.unbind())
    missing = [None] * (m - made)
    scratch = list(poison(m + 2, *size, channels))
    scratch[-1] = None if missing else scratch[-1]
    # The first frame stands for a clip's start, where the history is zeros.
    inputs, moments = [None, *x[1:], *missing], [None, *stats[1:], *missing]
    ops.normalise(NormJob(norm, inputs, scratch, gain, shift, moments, m))

    weight = (random(channels, channels, 3, 3, 3) / (27 * channels) ** 0.5).bfloat16()
    values = FilterValues(weight, random(channels), (random(channels, 64) / 8).bfloat16())
    shape = FilterShape(channels, channels, (3, 3, 3), HALF, (1, 1), m, 64, BFLOAT, fp16_accumulate)
    config = Backend(backend).convolution(shape)
    skips, residuals = (
        random(made, *size, 64).bfloat16(),
        random(made, *size, channels).bfloat16(),
    )
    out, slots = poison(made, *size, channels), config.stats_slots(*size)
    partials = poison(made, channels // 4, slots, 2, dtype=torch.float32).unbind() if slots else ()
    job = ConvJob(_pack(config, values), scratch, [*out, *missing], (1, 1))
    config.convolve(
        [job._replace(residuals=[*residuals], skips=[*skips, *missing], partials=partials)]
    )

    normed = x.double()
    if kind == "group":
        normed = F.group_norm(normed.movedim(-1, 1), 32, eps=1e-6).movedim(1, -1)
    else:
        normed = normed / (normed.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    normed = F.silu(normed * gain + shift)
    normed[0] = 0
    exact = (
        _convolved(normed, weight)
        + values.bias
        + residuals
        + skips.double() @ values.skip.double().T
    )
    assert_rounded(out, exact, 1e-2 if fp16_accumulate else 4e-3)
    if partials:
        ops.finish(norm, partials, stats[:made].unbind(), out[0].numel())
        values = exact.movedim(-1, 1).reshape(made, groups, -1)
        expected = torch.stack((values.mean(2), values.var(2, correction=0).rsqrt()), dim=2)
        torch.testing.assert_close(stats[:made].double(), expected, rtol=1e-3, atol=1e-3)


def test_bias_on_an_edge_and_interleaved_output(backend, device):
    x = torch.randn(1, 19, 21, 32, device=device).half()
    values = FilterValues(
        torch.randn(40, 32, 1, 3, 3, device=device).half() / 16, torch.randn(4, 40, device=device)
    )
    whole = torch.full((38, 42, 40), torch.nan, dtype=HALF, device=device)
    config = Backend(backend).convolution(FilterShape(32, 40, (1, 3, 3), HALF))
    packed = _pack(config, values)
    config.convolve([ConvJob(packed, [x[0]], [whole[1::2, ::2]], (1, 1), edge=(18, 0))])
    exact = _convolved(x, values.weight)[0] + values.bias[0]
    exact[18, 1:] += values.bias[1]
    exact[:18, 0] += values.bias[2]
    exact[18, 0] += values.bias[3]
    assert_rounded(whole[1::2, ::2], exact, 3e-4)
    assert whole[::2].isnan().all() and whole[:, 1::2].isnan().all()


@pytest.mark.parametrize("along_columns", [False, True])
def test_a_flat_input_gives_every_output_of_a_tile_the_same_bits(backend, device, along_columns):
    """Each row has a colour of its own, which is the same in every column and frame."""
    height, width, channels, norm = 6, 16, 64, NormShape("group", True, 4, 1e-6)
    x = torch.randn(height, 1, channels, device=device).half().repeat(1, width, 1)
    gain, shift = 8 * torch.randn(2, channels, device=device)
    weight = torch.randn(channels, channels, 3, 3, 1 if along_columns else 3, device=device) / 24
    ops, stats = Backend(backend).select(NORM).kernels, torch.empty(4, 2, device=device)
    ops.measure(norm, [x], [stats])
    count, columns = (1, width // 4) if along_columns else (6, width)
    job = NormJob(norm, [x] * count, (), gain, shift, [stats] * count, 4)
    if along_columns:
        job = job._replace(padding=(0, 1), border="replicate", along_columns=True)

    def outputs(points):
        passes, out = x.new_empty(6, height, columns, channels), x.new_empty(4, height, columns, 64)
        ops.normalise(job._replace(outputs=[*passes], winograd_points=points))
        kernel = weight.shape[2:]
        shape = FilterShape(channels, channels, kernel, HALF, winograd_m=4, winograd_points=points)
        config = Backend(backend).convolution(shape)
        packed = _pack(config, FilterValues(weight))
        config.convolve([ConvJob(packed, [*passes], [*out], (1, kernel[2] // 2))])
        return passes, out

    (passes, flat), (_, striped) = outputs(winograd.FLAT), outputs(winograd.BALANCED)
    assert not passes[[0, 2, 3, 4, 5]].any()
    assert (flat == flat[0]).all() and (striped != striped[0]).any()
    normed = F.group_norm(x.double().permute(2, 0, 1)[None], 4, gain.double(), shift.double(), 1e-6)
    taps, padding = weight.double().sum(2), (1, weight.shape[4] // 2)
    exact = F.conv2d(F.silu(normed), taps, padding=padding)[0].permute(1, 2, 0)
    assert_rounded(flat[0], exact[:, :columns], 2e-3)


def test_a_stream_beyond_fp16_is_stored_at_a_fraction_of_its_size(backend, device):
    scale, size = 2.0**-10, (5, 7)
    x, stream = (
        torch.randn(1, *size, 32, device=device),
        1e5 * torch.randn(*size, 64, device=device),
    )
    weight, bias = 1e4 * torch.randn(32, 32, 1, 3, 3, device=device), 1e5 * x[0, 0, 0]
    weight, skip = weight.clamp(-6e4, 6e4).half(), (torch.randn(32, 64, device=device) / 8).half()
    shape = FilterShape(32, 32, (1, 3, 3), HALF, skip_channels=64, factors=Factors(scale, scale, 1))
    config, x, stored = Backend(backend).convolution(shape), x.half(), (scale * stream).half()
    out = x.new_full((*size, 32), torch.nan)
    packed = _pack(config, FilterValues(weight, bias, skip))
    config.convolve([ConvJob(packed, [x[0]], [out], (1, 1), skips=[stored])])
    exact = scale * (_convolved(x, weight)[0] + bias) + stored.double() @ skip.double().T
    assert_rounded(out, exact, 1e-3)
