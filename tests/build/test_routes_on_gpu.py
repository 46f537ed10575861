"""Both routes on a real card, each in a new process: Wan 2.1 decodes 1280x720x33.

`pytest -s` shows the figures. The comparisons need the module: run scripts/build_module.py first.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from build_support import needs_nvcc, run, without_nvcc
from halo_support import ROOT, comfyui_path

from comfy_halo.kernels_native.catalog.variants import KERNEL_GROUPS
from comfy_halo.kernels_native.runtime import loader

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def decode(label, root, cache, **variables):
    script = Path(__file__).with_name("timed_decode.py")
    variables = {
        "COMFYUI_PATH": str(comfyui_path()),
        "HALO_KERNEL_CACHE": str(cache),
        "HALO_COMPILE_ROUTE": None,
        "HALO_DISABLE_KERNELS": None,
        "CUDA_CACHE_DISABLE": "1",  # NVRTC has a cache of its own, which would flatter it
    } | variables
    output = run(sys.executable, script, root, **variables)
    report = json.loads(next(line for line in output.splitlines() if line.startswith('{"route"')))
    print(f"\n{label}: {report}")
    assert not report["ran_stock"]
    return report


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("routes")


@pytest.fixture(scope="module")
def plain_clone(scratch):
    """A decode with no built module, no nvcc and an empty cache."""
    clone = scratch / "ComfyUI-Halo"
    for folder in ("engine", "kernels_native", "patches"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("_C.*"))
    for file in ("__init__.py", "_version.py"):
        shutil.copy(ROOT / file, clone)
    return decode("plain clone", clone, scratch / "cache", **without_nvcc(scratch))


@pytest.fixture(scope="module")
def built_module(scratch, plain_clone):
    """A decode on the module. It shares the cache, and so any choice that was made by timing."""
    if not list(ROOT.glob("kernels_native/_C.*")):
        pytest.skip("there is no built module")
    report = decode("built module", ROOT, scratch / "cache", HALO_COMPILE_ROUTE="module")
    assert report["route"] == "built module"
    return report


def test_a_plain_clone_runs_our_kernels(plain_clone):
    assert plain_clone["route"] == f"NVRTC {loader.compiler().version}"
    assert plain_clone["kernels_compiled"] > 0
    assert "mma" in plain_clone["backend"]


def test_a_new_resolution_compiles_nothing(plain_clone):
    assert plain_clone["kernels_compiled_for_a_new_size"] == 0


def test_both_routes_give_the_same_bits(plain_clone, built_module):
    assert built_module["backend"] == plain_clone["backend"]
    assert built_module["picture"] == plain_clone["picture"]


def test_every_kernel_passes_the_diagnostics_self_test():
    output = run(sys.executable, ROOT / "scripts/diagnose.py")
    print(f"\n{output}")
    assert ": ok" in output


def build_int8_for_sm_80(clone):
    """A copy of the pack with what a Dockerfile would build, less the kernels that go unused."""
    for folder in ("cmake", "kernels_native", "scripts"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("_C.*"))
    for file in ("__init__.py", "_version.py", "CMakeLists.txt"):
        shutil.copy(ROOT / file, clone)
    unused = [group for group in KERNEL_GROUPS if not group.startswith("linear")]
    options = [f"-DHALO_WITH_{group.upper()}=OFF" for group in unused]
    run(sys.executable, clone / "scripts/build_module.py", "-DHALO_COMPUTE_CAPS=80", *options)


def linears(clone, device="cuda:0", **variables):
    script = Path(__file__).with_name("quantized_linears.py")
    output = run(sys.executable, script, clone, device, HALO_BACKEND="mma", **variables)
    report = json.loads(next(line for line in output.splitlines() if line.startswith('{"int8"')))
    assert report["int8"]["error"] < 0.02 and report["fp8"]["error"] < 0.005, report
    return report["int8"], report["fp8"]


@needs_nvcc
def test_a_module_for_sm_80_leaves_fp8_to_nvrtc_or_to_torch(tmp_path):
    for tool in ("cmake", "ninja", "nanobind"):
        pytest.importorskip(tool)
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a card with fp8")
    clone = tmp_path / "ComfyUI-Halo"
    build_int8_for_sm_80(clone)

    int8, fp8 = linears(clone)
    assert int8["backend"] == fp8["backend"] == "mma", (int8, fp8)
    assert int8["quantizer"] in ("built module for compute_80", "built module for sm_80")
    assert fp8["quantizer"].startswith("NVRTC")

    int8, fp8 = linears(clone, HALO_COMPILE_ROUTE="module")
    assert (int8["backend"], fp8["backend"]) == ("mma", "torch"), (int8, fp8)
    assert "the built module" in fp8["reason"]
