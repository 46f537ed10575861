"""With a slim module and no NVRTC, the ops take the next back end and say why."""

from types import SimpleNamespace

import pytest
import torch

from comfy_halo.kernels_native import _built, _loader, _nvrtc, _select, _selftest, _sources
from comfy_halo.kernels_native._variants import FAMILIES, VARIANTS


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    ("left_out", "expected"),
    [(["conv_wgmma"], "mma"), (["conv_wgmma", "conv_mma"], "cudnn"), (["norm"], "torch")],
)
def test_the_next_back_end_takes_over(driver, monkeypatch, left_out, expected):
    module = SimpleNamespace(
        cuda_version=13000,
        families=set(FAMILIES) - set(left_out),
        kernels={name: (_sources.digest(v.source()), ["sm_90a"]) for name, v in VARIANTS.items()},
        function=lambda name: 1,
    )
    monkeypatch.delenv("HALO_BACKEND", raising=False)
    monkeypatch.setattr(_built, "_import", lambda: module)
    monkeypatch.setattr(_loader, "compiler", lambda: _nvrtc.Nvrtc(["libnvrtc.so.0"]))
    monkeypatch.setattr(_select, "card", lambda index: SimpleNamespace(capability=90))
    monkeypatch.setattr(_selftest, "failures", lambda index: {})
    backend = _select.select(torch.device("cuda", 0), torch.float16)
    assert backend.name == expected
    assert f"leaves out the {left_out[-1]} kernels, and NVRTC did not load" in backend.reason
