"""A norm's scale and shift, taken from a coarser frame."""

import pytest
import torch
from halo_support.tensors import assert_only_view_written, assert_rounded

from comfy_halo.kernels_native.dispatch.backend import Backend
from comfy_halo.kernels_native.norm import NORM


@pytest.mark.parametrize("by_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("side, top, channels", [(1, 0, 512), (2, 1, 24), (8, 5, 128)])
def test_a_band_is_modulated_in_place(backend, device, side, top, channels, by_dtype):
    frames, height, width = 50, 13, 5 * side
    whole = torch.full((frames, height + 5, width, channels), torch.nan, device=device).half()
    band = whole[:, 1 : 1 + height].normal_()
    by = torch.randn(frames, -(-(top + height) // side), 5, 2 * channels, device=device)
    by = by.to(by_dtype)
    fine = by.double().repeat_interleave(side, 1).repeat_interleave(side, 2)
    scale, shift = fine[:, top : top + height].chunk(2, dim=3)
    exact = band * scale + shift
    Backend(backend).select(NORM).kernels.modulate(band.unbind(), by.unbind(), top)
    assert_rounded(band, exact)
    assert_only_view_written(whole, band)
