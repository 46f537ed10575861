"""The real CMake build and its inventory, on a table of toy kernels so that they take seconds."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from build_support import NVCC, copy_checkout, images_in, needs_linux, needs_nvcc, run, without_nvcc
from halo_support import ROOT
from halo_support.fake_driver import TOY_HEADER

pytestmark = [pytest.mark.slow, needs_linux, needs_nvcc]

TOY_TABLE = """
VARIANTS = {
    "toy_turing": Variant("toy_turing", "plain", "turing.cuh", "Fill<1>", 75),
    "toy_ampere": Variant("toy_ampere", "plain", "toy/ampere.cuh", "Fill<2>", 80),
    "toy_hopper": Variant("toy_hopper", "exact", "hopper.cuh", "Fill<3>", 90, True),
}
KERNEL_GROUPS = ("plain", "exact")
"""
IMAGES = {
    "toy_turing": ["sm_75", "sm_86", "sm_90", "compute_75"],
    "toy_ampere": ["sm_86", "sm_90", "compute_86"],
    "toy_hopper": ["sm_90a"],
}
DESCRIBE = """import _C, json
print(json.dumps([_C.version, _C.architectures, sorted(_C.families), _C.kernels]))"""


def toy_checkout(folder):
    copy_checkout(folder)
    with (folder / "kernels_native/catalog/variants.py").open("a") as table:
        table.write(TOY_TABLE)
    (folder / "kernels_native/csrc/toy").mkdir()
    for name in ("turing", "toy/ampere", "hopper"):
        (folder / f"kernels_native/csrc/{name}.cuh").write_text(TOY_HEADER)
    return folder


def build(checkout, *options):
    """Builds in place, and returns the names of the sources that were compiled."""
    log = run(
        *(sys.executable, checkout / "scripts/build_module.py", *options),
        CUDA_COMPUTE_CAPS="7.5;sm_86 90,86",
        CUDA_COMPUTE_CAP="80",
        CCACHE_DIR=str(checkout.parents[1] / "ccache"),
    )
    return re.findall(r"Building \w+ object .*/(.+)\.o$", log, re.MULTILINE)


def describe(checkout):
    return json.loads(run(sys.executable, "-c", DESCRIBE, cwd=checkout / "kernels_native"))


def configure(checkout, folder, *options, status=0, **variables):
    import cmake

    command = [Path(cmake.CMAKE_BIN_DIR, "cmake"), "-S", checkout, "-B", folder, *options]
    variables = {"CUDA_COMPUTE_CAPS": None, "CUDA_COMPUTE_CAP": None} | variables
    log = run(*command, f"-DPython_EXECUTABLE={sys.executable}", status=status, **variables)
    return " ".join(log.split())  # CMake wraps its messages


def inventory(folder, *options, status=0):
    script = ROOT / "scripts/build_inventory.py"
    return run(sys.executable, script, "--build", folder, *options, status=status)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    for tool in ("cmake", "ninja", "nanobind"):
        pytest.importorskip(tool)
    return toy_checkout(tmp_path_factory.mktemp("first") / "ComfyUI-Halo.v1")


@pytest.fixture(scope="module")
def built(checkout):
    build(checkout)
    return checkout


def test_the_binary_holds_what_was_asked_for_and_says_so(built):
    _, architectures, families, kernels = describe(built)
    assert (architectures, families) == ([75, 86, 90], ["exact", "plain"])
    assert {name: images for name, (_, images) in kernels.items()} == IMAGES
    (binary,) = built.glob("kernels_native/_C*.so")
    assert images_in(binary) == {name: set(images) for name, images in IMAGES.items()}
    assert not re.search("libcuda|libtorch", run("ldd", binary))


def test_the_inventory_of_a_ninja_build(built):
    folder = built / "build/module"
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    report = json.loads(inventory(folder, "--json"))
    (module,) = report["modules"]
    assert (module["name"], module["total_units"], report["not_configured"]) == ("_C", 4, {})
    assert [unit["source"] for unit in module["direct"]["units"]] == ["binding.cpp"]
    units = [unit for group in module["families"].values() for unit in group["units"]]
    assert {unit["source"].removesuffix(".cu"): unit["architectures"] for unit in units} == IMAGES
    assert all(unit["seconds"] > 0 for unit in units)
    assert re.search(r"exact, from halo_exact: 1 +[\d.]+ s  sm_90a", inventory(folder))
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_a_second_checkout_comes_from_the_cache(built, tmp_path_factory):
    ccache = {"CCACHE_DIR": str(built.parents[1] / "ccache")}
    run("ccache", "--zero-stats", **ccache)
    compiled = build(toy_checkout(tmp_path_factory.mktemp("second") / "another name"))
    counts = dict(line.split() for line in run("ccache", "--print-stats", **ccache).splitlines())
    hits = int(counts["direct_cache_hit"]) + int(counts["preprocessed_cache_hit"])
    assert hits >= 0.9 * len(compiled) > 0


def test_an_edit_recompiles_only_its_unit(built):
    before = describe(built)[3]
    assert build(built) == []
    header = built / "kernels_native/csrc/toy/ampere.cuh"
    header.write_text(TOY_HEADER.replace("= kValue", "= 7"))
    assert build(built) == ["toy_ampere.cu"]
    after = describe(built)[3]
    assert [name for name in after if after[name] != before[name]] == ["toy_ampere"]


def test_a_new_version_recompiles_no_kernel(built):
    (built / "_version.py").write_text('__version__ = "9.8.7"\n')
    assert build(built) == ["binding.cpp"]
    assert describe(built)[0] == "9.8.7"


def test_the_inventory_of_a_slim_makefile_build(checkout, tmp_path):
    options = ["-G", "Unix Makefiles", "-DHALO_WITH_EXACT=OFF", "-DHALO_COMPUTE_CAPS=89;90"]
    log = configure(checkout, tmp_path, *options, CUDA_COMPUTE_CAPS="75")
    assert "builds for 89,90 (from HALO_COMPUTE_CAPS)" in log
    report = json.loads(inventory(tmp_path, "--json"))
    (module,) = report["modules"]
    assert (list(module["families"]), module["total_units"]) == (["plain"], 3)
    assert module["families"]["plain"]["architectures"] == ["sm_89", "sm_90", "compute_89"]
    assert report["not_configured"] == {"halo_exact": "HALO_WITH_EXACT is OFF"}

    configure(checkout, tmp_path, "-DHALO_WITH_EXACT=ON", "-DHALO_COMPUTE_CAPS=86")
    assert "halo_exact is not configured: it runs on none" in inventory(tmp_path)


def test_the_inventory_needs_a_build(tmp_path):
    assert "no build directory" in inventory(tmp_path / "missing", status=2)
    assert "not a configured build directory" in inventory(tmp_path, status=2)


def test_an_unknown_architecture_stops_the_build(checkout, tmp_path):
    log = configure(checkout, tmp_path, status=1, CUDA_COMPUTE_CAPS="86,99")
    assert "CUDA_COMPUTE_CAPS names '99'" in log
    assert "Valid: 75, 80, 86" in log


def test_without_nvcc_there_is_a_message_and_no_module(checkout, tmp_path):
    variables = without_nvcc(tmp_path) | {"CUDA_HOME": str(tmp_path)}
    folder = tmp_path / "build"
    log = configure(checkout, folder, **variables)
    assert "which has no bin/nvcc" in log
    assert "nvcc was not found through CUDA_HOME, CUDA_PATH or PATH" in log
    assert "_C is not configured: nvcc was not found" in inventory(folder)
    log = configure(checkout, folder, "-DHALO_REQUIRE_MODULE=ON", status=1, **variables)
    assert "cannot build the module" in log


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_nvcc_is_found_through_a_variable(checkout, tmp_path, variable):
    home = Path(NVCC).parents[1]
    variables = without_nvcc(tmp_path) | {variable: str(home)}
    log = configure(checkout, tmp_path / "build", "-DHALO_COMPUTE_CAPS=80", **variables)
    assert f"{home}/bin/nvcc builds for 80" in log
