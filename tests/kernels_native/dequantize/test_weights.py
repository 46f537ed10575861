"""Packed weights, decoded to the bit as the `gguf` package and comfy-kitchen decode them."""

import numpy as np
import pytest
import torch
from comfy_kitchen.backends.eager import convrot_w4a4, quantization

from comfy_halo.kernels_native.catalog.dequantize import FORMATS, GGUF_FORMATS
from comfy_halo.kernels_native.dequantize import DEQUANTIZE_WEIGHT, DequantizeProblem, PackedWeight
from comfy_halo.kernels_native.dispatch import Backend, select, selftest

FP8, INT8 = torch.float8_e4m3fn, torch.int8
on_each_backend = pytest.mark.parametrize(
    "backend", ["torch", "emulated", pytest.param("mma", marks=pytest.mark.gpu)], indirect=True
)
in_each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@pytest.fixture
def assert_decodes_to(backend, device):
    """Rows lie apart in both data and result, and what is around the result must stay."""

    def run(weight, due):
        parts = (x if x is None else x.to(device) for x in weight[1:])
        weight = PackedWeight(weight.format, *parts)
        data = weight.data.view(torch.uint8)
        weight = weight._replace(data=torch.nn.functional.pad(data, (0, 8))[:, :-8])
        whole = torch.full((len(due) + 1, due.shape[1] + 8), 99, dtype=due.dtype, device=device)
        out = whole[:-1, :-8]
        chosen = select(device).select(DEQUANTIZE_WEIGHT, DequantizeProblem.of(weight, out))
        assert chosen.kernels.is_native == (backend != "torch"), chosen.reason
        chosen.kernels.dequantize(weight, out)
        torch.testing.assert_close(out.cpu(), due, rtol=0, atol=0, equal_nan=True)
        assert (whole[-1] == 99).all() and (whole[:, -8:] == 99).all()

    return run


def random_bytes(*size):
    return torch.randint(256, size, dtype=torch.uint8)


@on_each_backend
@in_each_dtype
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_gguf(assert_decodes_to, name, dtype):
    """Any bytes are a block, so these reach every code, and scales that are tiny or not finite."""
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[name]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = random_bytes(37, 3 * block_bytes)
    with np.errstate(invalid="ignore"):
        due = torch.from_numpy(gguf.quants.dequantize(data.numpy(), kind)).to(dtype)
    assert due.shape[1] == 3 * block and due.isfinite().float().mean() > 0.5
    assert_decodes_to(PackedWeight(name, data), due)


@on_each_backend
@in_each_dtype
def test_mxfp8(assert_decodes_to, dtype):
    sizes = torch.randn(160, 160).mul(3).exp2()
    data, scales = quantization.quantize_mxfp8(torch.randn(160, 160) * sizes)
    data.view(torch.uint8)[0, :128], data.view(torch.uint8)[1, :128] = torch.arange(256).view(2, -1)
    due = quantization.dequantize_mxfp8(data, scales, dtype)
    assert_decodes_to(PackedWeight("mxfp8", data, scales), due[:150, :136])


@on_each_backend
@in_each_dtype
def test_nvfp4(assert_decodes_to, dtype):
    weight = torch.randn(144, 112) * torch.randn(144, 1).mul(3).exp2()
    scale = weight.abs().max() / (448 * 6)
    data, scales = quantization.quantize_nvfp4(weight, scale)
    due = quantization.dequantize_nvfp4(data, scale, scales, torch.float32).to(dtype)
    assert_decodes_to(PackedWeight("nvfp4", data, scales, scale), due[:131, :104])


@on_each_backend
def test_w4a4(assert_decodes_to):
    data = random_bytes(9, 128).view(INT8)
    due = convrot_w4a4.prepare_int4_weight_for_int8_linear(data)
    assert_decodes_to(PackedWeight("w4a4", data), due)


@on_each_backend
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("w4a8", {}),
        ("w4a8", {"codebook": False, "group_size": 8}),
        ("w4a8", {"scale_dtype": torch.float32, "group_size": 128}),
        ("w6a8", {"bits": 6}),
    ],
)
def test_grouped_codes_on_the_int8_grid(assert_decodes_to, name, options):
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.w4a8_int8")
    data, scales, *_, codebook = kitchen.quantize_w4a8_int8_weight(torch.randn(9, 512), **options)
    due = kitchen._dequant_int4_grouped_to_int8(data, scales, codebook, 512 // scales.shape[1])
    assert_decodes_to(PackedWeight(name, data, scales, codebook=codebook), due)


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("mma", marks=pytest.mark.gpu)], indirect=True
)
def test_the_self_test_passes_in_every_format(backend, device):
    found = {case.label: selftest.check(case, device) for case in DEQUANTIZE_WEIGHT.cases}
    assert found == dict.fromkeys(FORMATS)


@pytest.mark.parametrize(
    ("weight", "fault"),
    [
        (PackedWeight("IQ2_XS", random_bytes(4, 74)), "IQ2_XS is not a format"),
        (PackedWeight("Q4_K", random_bytes(4, 144)), "whole blocks of 256"),
        (PackedWeight("Q8_0", random_bytes(4, 67)), r"needs \(4, 68\) bytes of data"),
        (PackedWeight("Q8_0", random_bytes(5, 68)), r"has \(5, 68\)"),
        (PackedWeight("Q8_0", random_bytes(272)), r"has \(272,\)"),
        (PackedWeight("mxfp8", random_bytes(4, 64), random_bytes(4, 2)), r"\(128, 4\) bytes of sc"),
        (PackedWeight("nvfp4", random_bytes(4, 32), random_bytes(128, 4)), "one scale in fp32"),
        (PackedWeight("w4a8", random_bytes(4, 32), torch.ones(4, 3)), "equal groups"),
        (PackedWeight("w4a8", random_bytes(4, 32), torch.ones(4, 4), None, torch.ones(8)), "of 16"),
        (PackedWeight("w4a4", random_bytes(4, 32)), "decodes to int8"),
    ],
)
def test_a_malformed_weight_is_refused_with_the_reason(weight, fault):
    with pytest.raises(ValueError, match=fault):
        DEQUANTIZE_WEIGHT.native[0].dequantize(weight, torch.empty(4, 64, dtype=torch.float16))


@pytest.mark.parametrize(
    ("weight", "dtype", "reason"),
    [
        (PackedWeight("Q8_0", random_bytes(4, 68)), torch.float32, "to torch.float32"),
        (PackedWeight("Q8_0", random_bytes(4, 69)[:, 1:]), torch.float16, "aligned"),
        (PackedWeight("w4a8", random_bytes(4, 32), torch.ones(4, 16)), INT8, "multiple of 8"),
    ],
)
def test_torch_decodes_what_the_kernel_does_not_take(weight, dtype, reason):
    out = torch.zeros(4, 64, dtype=dtype)
    chosen = Backend("mma").select(DEQUANTIZE_WEIGHT, DequantizeProblem.of(weight, out))
    chosen.kernels.dequantize(weight, out)
    assert reason in chosen.reason and out.any()
