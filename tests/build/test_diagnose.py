"""The diagnostic command: as a user runs it, and on a fake card whose kernel is wrong."""

import runpy
import sys

import pytest
import torch
from build_support import run
from halo_support import ROOT

from comfy_halo.kernels_native.dispatch import selftest
from comfy_halo.kernels_native.runtime import loader

SCRIPT = ROOT / "scripts/diagnose.py"


def test_it_explains_kernels_that_are_off(tmp_path):
    output = run(sys.executable, SCRIPT, cwd=tmp_path, HALO_DISABLE_KERNELS="1")
    assert torch.__version__ in output
    assert "off, since HALO_DISABLE_KERNELS is set" in output
    assert "there is no kernel to test" in output


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_it_names_the_route_and_a_failing_kernel(driver, monkeypatch, capsys):
    driver.set(capabilities=89)
    monkeypatch.setenv("HALO_COMPILE_ROUTE", "nvrtc")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(loader, "prepare", lambda names, index: None)
    monkeypatch.setattr(selftest, "run", lambda index: {"good": None, "bad": "off by 0.5"})
    monkeypatch.setattr(sys, "argv", [str(SCRIPT)])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    output = capsys.readouterr().out
    for expected in (
        "runs up to CUDA 13.0",
        "Card 0, sm_89, 99 KB",
        "for sm_89, since HALO_COMPILE_ROUTE is nvrtc",
        "kernels need sm_90, and Card 0 is sm_89",
        "1 of 2 kernels",
        "bad: FAILED: off by 0.5",
    ):
        assert expected in output
