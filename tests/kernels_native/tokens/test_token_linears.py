"""Linear layers and feed-forwards, element by element against fp64."""

import pytest
import torch
from comfy_kitchen.tensor.int8_utils import _build_hadamard
from halo_support.tensors import assert_only_view_written, assert_rounded
from torch.nn import functional

from comfy_halo.kernels_native.tokens import (
    Dense,
    FeedForward,
    Layer,
    LinearShape,
    Norm,
    feed_forward_bytes,
    linear_bytes,
    select_tokens,
)

ACTIVATIONS = {
    "none": lambda x: x,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "swiglu": lambda x: functional.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
}


def random_layer(kind, columns, depth, dtype, device, has_bias=True):
    """The layer, and the exact function of it."""
    bias = torch.randn(columns, device=device).to(dtype) if has_bias else None
    if kind == "dense":
        layer = Dense((torch.randn(columns, depth, device=device) * depth**-0.5).to(dtype), bias)
        weight = layer.weight.double()
    else:
        codes = (40 * torch.randn(columns, depth, device=device)).clamp(-127, 127).to(torch.int8)
        scale = (1 + torch.rand(columns, 1, device=device)) / 60 * depth**-0.5
        layer = Layer(codes, scale, bias, group=64)
        rotation = _build_hadamard(64, device, torch.float64)
        weight = ((codes * scale.double()).unflatten(1, (-1, 64)) @ rotation).flatten(1)
    return layer, lambda x: x.double() @ weight.T + (bias.double() if has_bias else 0)


def guarded_scratch(size, device):
    whole = torch.full((size + 256,), 255, dtype=torch.uint8, device=device)
    return whole[size:], whole[:size]


def noise(kind, dtype, gemms=1):
    """Over six deviations of what rounding each GEMM's input and output leaves."""
    return gemms * (3 * torch.finfo(dtype).eps + (0.045 if kind == "int8" else 0))


@pytest.fixture(params=["dense", "int8"])
def kind(request):
    return request.param


@pytest.mark.parametrize(
    ("tokens", "tile", "activation", "has_bias", "residual"),
    [
        (261, 261, "none", True, "gated"),
        (70, 32, "norm", True, None),
        (1, 1, "gelu_tanh", True, "plain"),
        (37, 16, "swiglu", False, "gated"),
        (130, 130, "none", False, "plain"),
        (5, 5, "none", False, None),
    ],
)
def test_a_linear_layer(
    ops, poisoned, device, dtype, kind, tokens, tile, activation, has_bias, residual
):
    layer, function = random_layer(kind, 264, 192, dtype, device, has_bias)
    x = torch.randn(tokens, 8 + 192 * (1 + (activation == "swiglu")), device=device).to(dtype)[
        :, 8:
    ]
    if activation == "norm":
        shift = torch.randn(10, 192, device=device)
        options = {"norm": Norm("rms", 0.1, shift=shift, group_tokens=7)}
        exact = function(
            functional.rms_norm(x.double(), (192,), eps=0.1) + shift.repeat_interleave(7, 0)
        )
    else:
        options = {"activation": activation}
        exact = function(ACTIVATIONS[activation](x.double()))
    whole, out = poisoned(tokens, 264)
    if residual:
        gate = (1 + torch.rand(264, device=device)).to(dtype) if residual == "gated" else None
        options |= {"add": True, "gate": gate}
        exact = out.normal_().double() + (exact if gate is None else gate * exact)
    shape, has_pass = LinearShape.of(layer), activation != "none"
    size = linear_bytes(tile, shape, dtype, norm=has_pass, add=bool(residual))
    guard, scratch = guarded_scratch(size, device)
    ops.linear(x, layer, out, scratch, **options)
    assert_only_view_written(whole, out)
    assert (guard == 255).all()
    assert_rounded(out, exact, noise(kind, dtype))


@pytest.mark.parametrize(
    ("tokens", "tile", "activation", "layers", "has_bias"),
    [
        (261, 261, "swiglu", 1, True),
        (70, 32, "swiglu", 2, False),
        (37, 20, "gelu_tanh", 1, True),
    ],
)
def test_a_feed_forward_in_place(
    ops, poisoned, device, dtype, kind, tokens, tile, activation, layers, has_bias
):
    width = 192 * (1 + (activation == "swiglu")) // layers
    made = [random_layer(kind, width, 64, dtype, device, has_bias) for _ in range(layers)]
    up, up_functions = zip(*made, strict=True)
    down, down_function = random_layer(kind, 64, 192, dtype, device, has_bias)
    gain, gate = (1 + torch.rand(2, 64, device=device) / 4).to(dtype)
    whole, x = poisoned(tokens, 64)
    normalised = functional.rms_norm(x.normal_().double(), (64,), gain.double(), 1e-5)
    hidden = ACTIVATIONS[activation](torch.cat([each(normalised) for each in up_functions], 1))
    exact = x.double() + gate * down_function(hidden)
    size = feed_forward_bytes(tile, list(map(LinearShape.of, up)), LinearShape.of(down), dtype)
    guard, scratch = guarded_scratch(size, device)
    norm, network = Norm("rms", 1e-5, gain), FeedForward(up, activation, down)
    ops.feed_forward(x, network, x, scratch, norm=norm, add=True, gate=gate)
    assert_only_view_written(whole, x)
    assert (guard == 255).all()
    assert_rounded(x, exact, noise(kind, dtype, gemms=2))


@pytest.mark.parametrize("step", ["residual", "gated residual", "gelu_tanh"])
def test_what_follows_a_gemm(ops, poisoned, device, dtype, kind, step):
    layer, function = random_layer(kind, 72, 128, dtype, device)
    x = torch.randn(21, 128, device=device).to(dtype)
    residual, gate = torch.randn(21, 80, device=device).to(dtype)[:, 8:], 1 + torch.rand(72).to(x)
    exact, options = {
        "residual": (residual + function(x), {"residual": residual}),
        "gated residual": (residual + gate * function(x), {"residual": residual, "gate": gate}),
        "gelu_tanh": (ACTIVATIONS["gelu_tanh"](function(x)), {"activation": "gelu_tanh"}),
    }[step]
    operand = ops.operand(x, layer, guarded_scratch(1 << 13, device)[1])
    size = ops.multiply_bytes(21, LinearShape.of(layer), layer.weight.dtype, "residual" in step)
    (guard, scratch), (whole, out) = guarded_scratch(size, device), poisoned(21, 72)
    ops.multiply(operand, layer, out, scratch, **options)
    assert_only_view_written(whole, out)
    assert (guard == 255).all()
    assert_rounded(out, exact, noise(kind, dtype, gemms=2 if step == "gelu_tanh" else 1))


def test_an_int8_layer_takes_fp32_activations(backend, device):
    ops = select_tokens(device, torch.float32, (torch.int8,))
    layer, function = random_layer("int8", 72, 128, torch.float32, device)
    x, out = torch.randn(9, 128, device=device), torch.full((9, 72), torch.nan, device=device)
    _, scratch = guarded_scratch(linear_bytes(9, LinearShape.of(layer), x.dtype), device)
    ops.linear(x, layer, out, scratch, norm=Norm("rms", 0.1))
    exact = function(functional.rms_norm(x.double(), (128,), eps=0.1))
    assert_rounded(out, exact, noise("int8", x.dtype))


def test_bad_arguments_are_refused():
    ops = select_tokens(torch.device("cpu"), torch.float32)
    x, layer, scratch = torch.zeros(4, 16), Dense(torch.zeros(16, 16)), torch.empty(0).byte()
    with pytest.raises(ValueError, match="one token needs 256"):
        ops.linear(x, layer, x.clone(), scratch, norm=Norm("rms", 0.1))
    with pytest.raises(ValueError, match=r"output is \[3, 16\], and must be \[4, 16\]"):
        ops.linear(x, layer, x[:3].clone(), scratch)
    with pytest.raises(ValueError, match="there is no residual"):
        ops.linear(x, layer, x.clone(), scratch, gate=x[0])
    with pytest.raises(ValueError, match=r"weight is torch\.float16"):
        ops.linear(x, Dense(layer.weight.half()), x.clone(), scratch)
