"""The cache that one command fills with no GPU is the one that a worker then hits."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from build_support import run, without_nvcc
from halo_support import ROOT, comfyui_path

from comfy_halo.kernels_native.catalog import VARIANTS
from comfy_halo.kernels_native.runtime import loader, nvrtc

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch"),
]
SCRIPT = ROOT / "scripts/compile_kernels.py"


def compile_for(*cards, scratch, **options):
    hidden = {"CUDA_VISIBLE_DEVICES": "", **without_nvcc(scratch)}
    return run(sys.executable, SCRIPT, *cards, cwd=scratch, **hidden, **options)


def test_a_worker_compiles_nothing(driver, kernel_cache, tmp_path, monkeypatch):
    names = [name for name, variant in VARIANTS.items() if variant.runs_on(75)]  # the fewest
    made = tmp_path / "made elsewhere"
    output = compile_for("7.5", scratch=tmp_path, HALO_KERNEL_CACHE=str(made))
    assert f"sm_75: {len(names)} kernels, {len(names)} compiled" in output

    driver.set(capabilities=75)
    monkeypatch.setenv("HALO_COMPILE_ROUTE", "nvrtc")
    assert loader.uncompiled(0) == names
    shutil.move(made, kernel_cache)
    assert loader.uncompiled(0) == []
    monkeypatch.delattr(nvrtc.Nvrtc, "compile")
    loader.prepare(names, 0)


def test_an_unknown_card_is_refused(tmp_path):
    assert "'4090', which cannot be built" in compile_for("4090", scratch=tmp_path, status=2)


def test_a_cache_that_cannot_be_written_fails_the_build(tmp_path):
    (tmp_path / "file").touch()
    cache = str(tmp_path / "file" / "cache")
    output = compile_for("75", scratch=tmp_path, status=1, HALO_KERNEL_CACHE=cache)
    assert "could not be stored" in output and "Traceback" not in output


@pytest.mark.gpu
def test_a_real_worker_compiles_nothing(kernel_cache, tmp_path):
    major, minor = torch.cuda.get_device_capability()
    print(compile_for(f"{major}.{minor}", scratch=tmp_path))
    entries = {path: path.stat().st_mtime_ns for path in kernel_cache.iterdir()}
    decode = Path(__file__).with_name("timed_decode.py")
    variables = {"COMFYUI_PATH": str(comfyui_path()), "HALO_COMPILE_ROUTE": "nvrtc"}
    output = run(sys.executable, decode, ROOT, **variables)
    report = json.loads(next(line for line in output.splitlines() if line.startswith('{"route"')))
    print(report)
    assert not report["ran_stock"] and report["route"].startswith("NVRTC")
    assert report["kernels_compiled"] == len(entries)  # it counts those in the cache
    assert entries == {path: path.stat().st_mtime_ns for path in entries}
