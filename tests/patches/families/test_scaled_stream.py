"""A network with GroupNorm stores its stream and its pixels at the scales that suit fp16."""

import pytest
import torch
from halo_support import FAMILIES, result_psnr, seeded_vae, synthetic_clip

from comfy_halo.engine.ir import stream_scales
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.families import recognise


@pytest.mark.parametrize(
    ("family", "is_scaled"),
    [("flux2", True), ("hunyuan", True), ("cogvideox", True), ("wan21", False), ("ltx090", False)],
)
def test_only_a_stream_that_group_norms_alone_read_is_scaled(family, is_scaled):
    with FAMILIES[family].architecture(32) as build, torch.device("meta"):
        networks = recognise(build().eval())
    for program, is_encoder in ((networks.decode.program, False), (networks.encode.program, True)):
        assert (bool(stream_scales(program)), program.is_encoder) == (is_scaled, is_encoder)


@pytest.mark.parametrize(("size", "is_redone"), [(2**18, False), (2**30, True)])
def test_a_stream_beyond_fp16s_range(emulated_card, size, is_redone):
    stock, in_fp32 = (
        seeded_vae("sd", dim=32, dtype=dtype, device="cpu")
        for dtype in (torch.bfloat16, torch.float32)
    )
    for vae in (stock, in_fp32):
        vae.first_stage_model.encoder.down[1].block[0].conv2.weight.mul_(size)
    pixels = synthetic_clip(1, 16, 32)
    exact = in_fp32.encode(pixels)
    ours, theirs = (
        result_psnr("encode", vae.encode(pixels), exact) for vae in (patch_vae(stock), stock)
    )
    record = records.latest()
    assert record["backend"] == "mma" and ("redone" in str(record["fallbacks"])) == is_redone
    assert ours > theirs + (-1 if is_redone else 6)


def test_8_bit_pixels_reach_the_first_layer_without_rounding(emulated_card):
    """That layer is made to see only how far a pixel is from a dark grey."""
    stock, in_fp32 = (
        seeded_vae("sd", dim=32, dtype=dtype, device="cpu")
        for dtype in (torch.float16, torch.float32)
    )
    for vae in (stock, in_fp32):
        layer = vae.first_stage_model.encoder.conv_in
        centre = (64 * layer.weight[:, :, 1, 1]).round()
        layer.weight.zero_()[:, :, 1, 1] = centre
        layer.bias.copy_(centre.sum(1) * 15 / 16)
    pixels = (6 + 5 * synthetic_clip(1, 16, 32)).round() / 255
    exact = in_fp32.encode(pixels)
    ours, theirs = (
        result_psnr("encode", vae.encode(pixels), exact) for vae in (patch_vae(stock), stock)
    )
    assert records.latest()["backend"] == "mma" and ours > theirs + 10
