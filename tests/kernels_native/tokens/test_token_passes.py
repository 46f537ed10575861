"""Norms and RoPE, element by element against fp64."""

import pytest
import torch
from comfy_kitchen.tensor.int8_utils import _build_hadamard
from halo_support.tensors import assert_only_view_written, assert_rounded
from torch.nn import functional

from comfy_halo.kernels_native.tokens import (
    HeadNorm,
    Layer,
    LinearShape,
    Norm,
    NormedTurn,
    Rope,
    RopeAxis,
    operand_bytes,
    select_tokens,
)

FP8, FP32 = torch.float8_e4m3fn, torch.float32


def modulated_norm(kind, tokens, channels, dtype, device):
    """An input with a large mean, a norm with every option, and their exact result."""
    x = (torch.randn(tokens, channels + 8, device=device) * 3 + 20).to(dtype)[:, 8:]
    gain, bias = (
        torch.randn(channels, device=device).to(dtype),
        torch.randn(channels, device=device),
    )
    scale, shift = torch.randn((tokens + 6) // 4, 2, channels, device=device).to(dtype).unbind(1)
    normalise = functional.rms_norm if kind == "rms" else functional.layer_norm
    exact = normalise(x.double(), (channels,), eps=0.1) * gain + bias
    scales, shifts = (t.double().repeat_interleave(4, 0)[3 : 3 + tokens] for t in (scale, shift))
    return x, Norm(kind, 0.1, gain, bias, scale, shift, 4, 3), exact * (1 + scales) + shifts


@pytest.mark.parametrize(
    ("kind", "tokens", "channels"),
    [("rms", 37, 256), ("layer", 35, 24), ("layer", 9, 1032), ("rms", 3, 2048), ("rms", 1, 16384)],
)
def test_a_modulated_norm(ops, poisoned, device, dtype, kind, tokens, channels):
    x, norm, exact = modulated_norm(kind, tokens, channels, dtype, device)
    whole, out = poisoned(tokens, channels)
    ops.norm(x, norm, out)
    assert_only_view_written(whole, out)
    assert_rounded(out, exact)


def test_a_norm_in_place_with_one_modulation_off_alignment(ops, device, dtype):
    x = torch.randn(21, 512, device=device).to(dtype)
    scale = torch.randn(513, device=device).to(dtype)[1:]
    exact = functional.rms_norm(x.double(), (512,), eps=1e-6) * (1 + scale.double())
    ops.norm(x, Norm("rms", 1e-6, scale=scale), x)
    assert_rounded(x, exact)


@pytest.mark.parametrize("weights", [torch.int8, FP8], ids=["int8", "fp8"])
@pytest.mark.parametrize(
    ("kind", "channels", "group"),
    [("rms", 2048, 256), ("layer", 5120, 256), ("layer", 2368, 64), ("layer", 72, 0)],
)
def test_a_norm_quantizes_in_the_same_pass(ops, device, dtype, weights, kind, channels, group):
    x, norm, exact = modulated_norm(kind, 7, channels, dtype, device)
    if group:
        hadamard = _build_hadamard(group, device, torch.float64)
        exact = (exact.unflatten(1, (-1, group)) @ hadamard).flatten(1)
    scale = torch.tensor(0.25, device=device)
    weight = torch.empty(8, channels, dtype=weights, device=device)
    layer = Layer(weight, scale, None, group, scale if weights == FP8 else None)
    size = operand_bytes(7, LinearShape.of(layer), dtype)
    scratch = torch.full((size,), 255, dtype=torch.uint8, device=device)
    codes, scales = ops.operand(x, layer, scratch, norm=norm)
    if weights == FP8:
        assert (scales == 0.25).all()
        assert_rounded(codes, exact * 4, noise=2e-4)
    else:
        assert_rounded(scales, exact.abs().amax(1) / 127)
        assert ((codes - exact / scales[:, None]).abs() <= 0.501).all()


def turned(values, angles, pairing):
    """By complex multiplication. ``angles`` is each token's ``cos + i sin``."""
    pairs = angles.shape[1]
    a, b = torch.arange(2 * pairs).view(2, -1)
    if pairing == "adjacent":
        a, b = 2 * a, 2 * a + 1
    product = torch.complex(values[..., a], values[..., b]) * angles[:, None]
    values[..., a], values[..., b] = product.real, product.imag
    return values


def rope_axis(positions, pairs, dtype, device, repeat=1):
    """As views of ComfyUI's 2x2 rotation matrices."""
    angles = torch.rand(positions, pairs, device=device) * 6
    table = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 2).to(dtype)
    axis = RopeAxis(table[..., 0], table[..., 2], repeat)
    return axis, torch.complex(axis.cos.double(), axis.sin.double())


@pytest.mark.parametrize(("heads", "width", "pairs"), [(5, 64, 24), (2, 128, 48), (1, 48, 24)])
def test_split_rope_on_interleaved_heads_repeats_over_a_batch(
    ops, device, dtype, heads, width, pairs
):
    qkv = torch.randn(3 * 7, heads, 3, width, device=device).to(dtype)
    before = qkv.double()
    axis, angles = rope_axis(7, pairs, dtype, device)
    ops.norm_rope(qkv[:, :, 0], qkv[:, :, 1], HeadNorm(0.1), Rope("split", (axis,)))
    for i in range(2):
        normalised = functional.rms_norm(before[:, :, i], (width,), eps=0.1)
        assert_rounded(qkv[:, :, i], turned(normalised, angles.repeat(3, 1), "split"))
    assert torch.equal(qkv[:, :, 2].double(), before[:, :, 2])


@pytest.mark.parametrize("step", ["both", "norm", "rope"])
def test_adjacent_rope_on_blocks_of_a_grid(ops, device, dtype, step):
    qkv = torch.randn(2 * 3 * 5, 3, 4, 64, device=device).to(dtype)
    before = qkv.double()
    gains = torch.randn(64, device=device).to(dtype), torch.randn(64, device=device)
    forms = (2, 7, 15), (3, 11, 5), (5, 12, 1)
    made = [rope_axis(size, pairs, FP32, device, repeat) for size, pairs, repeat in forms]
    axes, (t, h, w) = zip(*made, strict=True)
    along = t[:, None, None], h[None, :, None], w[None, None]
    angles = torch.cat([each.expand(2, 3, 5, -1) for each in along], 3).flatten(0, 2)
    norm = None if step == "rope" else HeadNorm(1e-6, *gains)
    ops.norm_rope(qkv[:, 0], qkv[:, 1], norm, None if step == "norm" else Rope("adjacent", axes))
    for i, gain in enumerate(gains):
        exact = before[:, i]
        if norm:
            exact = functional.rms_norm(exact, (64,), eps=1e-6) * gain
        assert_rounded(qkv[:, i], exact if step == "norm" else turned(exact, angles, "adjacent"))
    assert torch.equal(qkv[:, 2].double(), before[:, 2])


def normed_turn(x, tables, table_dtype, pairing, gain):
    """Every other token's rotations, and their exact result on ``x``."""
    tokens, _, width = x.shape
    angles = torch.rand(2 * tokens, tables, width // 2, device=x.device) * 6
    elements = [angles.cos(), -angles.sin(), angles.sin(), angles.cos()]
    matrices = torch.stack(elements, 3).to(table_dtype).unflatten(3, (2, 2))[::2]
    exact = functional.rms_norm(x.double().flatten(1), (x[0].numel(),), eps=0.1)
    exact = (exact if gain is None else exact * gain).view(tokens * tables, -1, width)
    cos, sin = matrices[..., 0].double().flatten(0, 1).unbind(2)
    exact = turned(exact, torch.complex(cos, sin), pairing).view(x.shape)
    return NormedTurn(0.1, gain, matrices, pairing), exact


@pytest.mark.parametrize("pairing", ["split", "adjacent"])
@pytest.mark.parametrize(
    ("heads", "width", "tables", "in_fp32"),
    [(40, 128, 1, True), (32, 64, 32, False), (5, 48, 5, True), (1, 16, 1, False)],
)
def test_rope_after_a_norm_over_all_heads(
    ops, poisoned, device, dtype, pairing, heads, width, tables, in_fp32
):
    whole, matrix = poisoned(5, heads * width)
    x = matrix.unflatten(1, (heads, width))
    x.copy_(torch.randn(x.shape, device=device) * torch.arange(1, heads + 1).to(device)[:, None])
    gain = torch.randn(heads * width, device=device).to(FP32 if tables == 5 else dtype)
    table_dtype = FP32 if in_fp32 else dtype
    turn, exact = normed_turn(x, tables, table_dtype, pairing, gain if heads > 1 else None)
    ops.norm_turn(x, turn)
    assert_only_view_written(whole, matrix)
    assert_rounded(x, exact)


@pytest.mark.parametrize(
    ("heads", "width", "reason"),
    [(3, 24, "multiple of 16"), (130, 128, "thread block"), (2, 32, "one aligned run")],
)
def test_heads_that_no_kernel_turns_run_on_torch(ops, device, dtype, caplog, heads, width, reason):
    x = torch.randn(3, heads, width, device=device).to(dtype)
    turn, exact = normed_turn(x, 1, FP32, "split", None)
    if heads == 2:
        turn = turn._replace(matrices=turn.matrices.mT.contiguous().mT)
    ops.norm_turn(x, turn)
    assert_rounded(x, exact)
    assert (reason in caplog.text) == ops.is_native
    caplog.clear()


def test_a_layout_that_no_kernel_reads_runs_on_torch_and_says_so(ops, device, dtype, caplog):
    x = torch.randn(5, 20, device=device).to(dtype)
    exact = functional.layer_norm(x.double(), (20,), eps=0.1)
    ops.norm(x, Norm("layer", 0.1), x)
    assert_rounded(x, exact)
    assert ("aligned runs of 8" in caplog.text) == ops.is_native
    caplog.clear()


def test_sizes_that_disagree_are_refused():
    ops, x = select_tokens(torch.device("cpu"), FP32), torch.zeros(9, 16)
    with pytest.raises(ValueError, match=r"gain is \[8\], and must be \[16\]"):
        ops.norm(x, Norm("rms", 0.1, torch.zeros(8)), x)
    with pytest.raises(ValueError, match=r"shift is \[2, 16\], and must be \[3, 16\]"):
        ops.norm(x, Norm("rms", 0.1, shift=torch.zeros(2, 16), group_tokens=4), x)
    with pytest.raises(ValueError, match="16 pairs, and a head has 16 values"):
        ops.norm_rope(x[:, None], x[:, None], None, Rope("split", (RopeAxis(x, x),)))
    with pytest.raises(ValueError, match=r"is \[8, 1, 8, 2, 2\], and must be \[9, 1, 8, 2, 2\]"):
        ops.norm_turn(x[:, None], NormedTurn(0.1, None, torch.zeros(8, 1, 8, 2, 2), "split"))
