"""Both routes on a real card, each in a new process: Wan 2.1 decodes 1280x720x33.

`pytest -s` shows the figures. The comparisons need the module: run scripts/build_module.py first.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from build_support import run, without_nvcc
from halo_support import ROOT, comfyui_path

from comfy_halo.kernels_native import _loader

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
    assert plain_clone["route"] == f"NVRTC {_loader.compiler().version}"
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
