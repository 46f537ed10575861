"""Mistakes planted in a copy of the product, which the emulated kernels must give away."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from halo_emulation import KernelFault
from halo_support.tensors import assert_rounded, channels_last

from comfy_halo.kernels_native import conv3d
from comfy_halo.kernels_native.conv import launch as conv_launch

WRONG_VALUES = AssertionError, "values are off"


def check_convolution():
    torch.manual_seed(0)
    x = channels_last(1, 64, 1, 27, 19, dtype=torch.float16, device="cpu")
    weight = (torch.randn(32, 64, 1, 3, 3) / 24).half()
    out = torch.full_like(x[:, :32], torch.nan, memory_format=torch.channels_last_3d)
    conv3d(x, weight, padding=(1, 1, 1, 1), out=out)
    assert_rounded(out, F.conv3d(x.double(), weight.double(), padding=(0, 1, 1)), 3e-4)


def plant(path, right, wrong):
    text = path.read_text()
    assert right in text, f"{path.name} has changed: plant this mistake in its new words"
    path.write_text(text.replace(right, wrong, 1))


def test_the_product_itself_passes(emulated_card):
    check_convolution()
    assert any("conv_mma" in name for name in emulated_card.launched)


def test_height_and_width_swapped_in_the_launcher(emulated_card, monkeypatch, tmp_path):
    copy = Path(shutil.copy(conv_launch.__file__, tmp_path))
    plant(copy, "height, width, channels = out.shape", "width, height, channels = out.shape")
    spec = importlib.util.spec_from_file_location(conv_launch.__name__, copy)
    spec.loader.exec_module(planted := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(conv_launch, "convolve", planted.convolve)
    with pytest.raises(WRONG_VALUES[0], match=WRONG_VALUES[1]):
        check_convolution()


@pytest.mark.parametrize(
    ("header", "right", "wrong", "error", "message"),
    [
        pytest.param(
            "conv/sm80_ring.cuh",
            "kPieces, thread % kPieces)",
            "kPieces, thread % kPieces ^ (thread / kPieces & 1))",
            *WRONG_VALUES,
            id="stores swizzled unlike loads",
        ),
        pytest.param(
            "conv/sm80_ring.cuh",
            "wait_for_copy_groups<0>();",
            ";",
            *WRONG_VALUES,
            id="a missing wait",
        ),
        pytest.param(
            "conv/sm80_ring.cuh", "__syncthreads();", "", *WRONG_VALUES, id="a missing barrier"
        ),
        pytest.param(
            "conv/epilogue.cuh",
            "< p.width",
            "<= p.width",
            KernelFault,
            r"(?s)out of bounds: write of 16 bytes at offset 32832 of a tensor of 32832.*epilogue",
            id="a write one column past the output",
        ),
        pytest.param(
            "conv/sm80_ring.cuh",
            "source.height - y : 0",
            "source.height + 1 - y : 0",
            KernelFault,
            "out of bounds: read",
            id="a read outside the input",
        ),
        pytest.param(
            "conv/sm80_ring.cuh",
            "weights_left > i",
            "weights_left >= i",
            KernelFault,
            "out of bounds: write of 16 bytes .* of a shared array",
            id="one copy past shared memory",
        ),
    ],
)
def test_a_mistake_in_a_header(emulated_card, tmp_path, header, right, wrong, error, message):
    emulated_card.headers = Path(shutil.copytree(emulated_card.headers, tmp_path / "csrc"))
    plant(emulated_card.headers / header, right, wrong)
    with pytest.raises(error, match=message):
        check_convolution()
