"""With a slim module and no NVRTC, the ops take the next back end and say why."""

from types import SimpleNamespace

import pytest
import torch
from halo_support.kernels import linears_on

from comfy_halo.kernels_native.catalog import sources, variants_in
from comfy_halo.kernels_native.catalog.variants import KERNEL_GROUPS, VARIANTS
from comfy_halo.kernels_native.dispatch import selection, selftest
from comfy_halo.kernels_native.runtime import loader, nvrtc, prebuilt

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
CARD = torch.device("cuda", 0)


@pytest.fixture
def build_without(driver, monkeypatch):
    def build(left_out, failing=()):
        kernels = {name: (sources.digest(v.source()), ["sm_90a"]) for name, v in VARIANTS.items()}
        module = SimpleNamespace(
            cuda_version=13000,
            families=set(KERNEL_GROUPS) - set(left_out),
            kernels=kernels,
            function=lambda name: 1,
        )
        monkeypatch.delenv("HALO_BACKEND", raising=False)
        monkeypatch.setattr(prebuilt, "_import", lambda: module)
        monkeypatch.setattr(loader, "compiler", lambda: nvrtc.Nvrtc(["libnvrtc.so.0"]))
        monkeypatch.setattr(
            selftest, "failures", lambda _, among: {n: "wrong" for n in among if n in failing}
        )

    return build


@pytest.mark.parametrize(
    ("left_out", "expected"),
    [(["conv_wgmma"], "mma"), (["conv_wgmma", "conv_mma"], "cudnn"), (["norm"], "torch")],
)
def test_the_next_back_end_takes_over(build_without, left_out, expected):
    build_without(left_out)
    backend = selection.select(CARD, torch.float16)
    assert backend.name == expected
    assert f"leaves out the {left_out[-1]} kernels, and NVRTC did not load" in backend.reason


@pytest.mark.parametrize(
    ("left_out", "int8", "fp8"),
    [
        (["conv_wgmma", "norm"], "wgmma", "wgmma"),
        (["linear_wgmma", "linear_mma_fp8"], "mma", "torch"),
        (["linear_passes"], "torch", "torch"),
    ],
)
def test_linear_layers_need_only_their_own_kernels(build_without, left_out, int8, fp8):
    build_without(left_out)
    assert [linears_on(CARD, is_fp8).name for is_fp8 in (False, True)] == [
        int8,
        fp8,
    ]


def test_a_kernel_that_fails_its_self_test_is_not_used(build_without):
    build_without([], failing=[*variants_in("conv_wgmma"), "halo_linear_wgmma_int8"])
    for backend in (
        selection.select(CARD, torch.float16),
        linears_on(CARD, False),
    ):
        assert backend.name == "mma" and "failed its self-test" in backend.reason
