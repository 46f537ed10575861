"""A real timing stays within the memory that it names, and gives all of it back."""

from dataclasses import replace

import pytest
import torch

from comfy_halo.kernels_native.dispatch import autotune

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("channels", "m", "stride"), [(96, 4, 1), (512, 4, 1), (128, 1, 2)])
def test_a_timing_fits_its_room(channels, m, stride, monkeypatch, tmp_path):
    monkeypatch.setenv("HALO_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "TESTED_CAPABILITIES", ())
    monkeypatch.setattr(autotune, "_answers", {})
    device = torch.device("cuda", 0)
    sizes = {"in_channels": channels, "out_channels": channels, "stride": (stride, stride)}
    shape = replace(autotune.FP16_ACCUMULATE_SHAPE, winograd_m=m, **sizes)
    room = autotune.timing_bytes(shape, device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    answer = autotune.cudnn_is_faster(shape, device, room=room)
    assert answer is not None and autotune.cudnn_is_faster(shape, device, room=0) is answer
    assert torch.cuda.max_memory_allocated() - before <= room
    assert torch.cuda.memory_allocated() == before
