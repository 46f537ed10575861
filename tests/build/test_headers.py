"""The rules that the device headers keep to."""

import re

import architectures
import pytest
import torch
from build_support import NVCC, needs_nvcc, run

from comfy_halo.kernels_native.catalog import sources
from comfy_halo.kernels_native.catalog.variants import VARIANTS, Variant
from comfy_halo.kernels_native.runtime import loader

HEADERS = {
    path.relative_to(sources.DIRECTORY).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(sources.DIRECTORY.rglob("*.cuh"))
}
needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


def test_inline_ptx_stands_only_in_the_ptx_folder():
    holders = {name for name, text in HEADERS.items() if re.search(r"\b(__)?asm(__)?\b", text)}
    assert holders == {name for name in HEADERS if name.startswith("ptx/")}


def test_the_kernels_reach_every_header_by_its_whole_path():
    reached = {name for variant in VARIANTS.values() for name in sources.headers(variant.source())}
    assert reached == set(HEADERS)


def test_portable_kernels_reach_nothing_of_hoppers():
    """A kernel that only ever runs beside a Hopper one is built for Hopper alone, too."""
    groups = {v.group for v in VARIANTS.values() if "ptx/sm90.cuh" in sources.headers(v.source())}
    for variant in VARIANTS.values():
        assert (variant.group in groups) == variant.architecture_specific, variant.name


@needs_nvrtc
def test_all_headers_compile_in_one_unit(monkeypatch):
    """So any two kernels can be fused without a clash of names."""
    texts = HEADERS | {"all.cuh": "".join(f'#include "{name}"\n' for name in HEADERS)}
    monkeypatch.setattr(sources, "_read", texts.__getitem__)
    variant = Variant("together", "test", "all.cuh", "halo::Copy", 90, True)
    compiled = loader.compiler().compile(variant, "sm_90a")
    assert compiled.image and not compiled.log


@pytest.mark.slow
@needs_nvcc
def test_nvcc_compiles_every_kernel(tmp_path):
    """Each kernel alone, and optimised, is for scripts/build_check.py and `.ci/run --all`."""
    if "-Ofc" not in run(NVCC, "--help"):
        pytest.skip("needs the fast compilation of nvcc 12.9 or later")
    units = {}
    for variant in VARIANTS.values():
        architecture = f"sm_{max(variant.min_capability, 90)}a"
        units[architecture] = units.get(architecture, "") + variant.source()
    for architecture, unit in units.items():
        (tmp_path / "unit.cu").write_text(unit)
        target = architectures.gencode(architecture)
        options = *sources.OPTIONS, target, "-Ofc=max", f"-I{sources.DIRECTORY}"
        run(NVCC, *options, "-c", "unit.cu", cwd=tmp_path)
