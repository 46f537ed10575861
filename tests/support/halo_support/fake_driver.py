"""A fake CUDA driver and a private cache, so that all but a kernel's run is tested with no GPU."""

import ctypes
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from comfy_halo.kernels_native import runtime
from comfy_halo.kernels_native.dispatch import selection
from comfy_halo.kernels_native.runtime import background, loader

#: A kernel that compiles in an instant, for tests of everything around the kernels.
TOY_HEADER = """#include "common.cuh"
template <int kValue>
struct Fill {
  struct Params { int* out; };
  static constexpr int kThreads = 32, kMinBlocks = 1;
  static HALO_DEVICE void run(const Params& p) { *p.out = kValue; }
};
"""


class FakeDriver:
    """The controls and the record of one private copy of fake_driver.c."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.library = ctypes.CDLL(str(path))

    def set(self, **values: int) -> None:
        """Sets the C file's variables; ``capabilities`` sets that of device 0."""
        for name, value in values.items():
            ctypes.c_int.in_dll(self.library, name).value = value

    def calls(self, kind: str) -> list[dict[str, Any]]:
        text = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self.library, "calls")))
        records = map(json.loads, text.splitlines())
        return [record for record in records if record.pop("call") == kind]

    def has_context(self) -> bool:
        context = ctypes.c_void_p()
        self.library.cuCtxGetCurrent(ctypes.byref(context))
        return bool(context)


@pytest.fixture
def kernel_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty kernel cache, and none of the user's switches."""
    monkeypatch.setenv("HALO_KERNEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HALO_DISABLE_KERNELS", raising=False)
    monkeypatch.delenv("HALO_COMPILE_ROUTE", raising=False)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def fake_driver_library(tmp_path_factory: pytest.TempPathFactory) -> Path:
    if sys.platform == "win32":
        pytest.skip("the fake driver needs Linux's tool chain")
    site_packages = Path(torch.__file__).parents[1]
    headers = [*site_packages.glob("nvidia/*/include/cuda.h")]
    headers += Path("/usr/local").glob("cuda/include/cuda.h")
    if not headers or not shutil.which("cc"):
        pytest.skip("needs a C compiler and cuda.h")
    library = tmp_path_factory.mktemp("driver") / "fake_driver.so"
    source = Path(__file__).with_name("fake_driver.c")
    # -Bsymbolic keeps its calls to itself away from a real driver in the same process.
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-Bsymbolic"]
    subprocess.run([*command, "-I", headers[0].parent, source, "-o", library], check=True)
    return library


@pytest.fixture
def driver(
    fake_driver_library: Path, kernel_cache: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> Iterator[FakeDriver]:
    """Puts the pack on a fake driver, whose device 0 is sm_90 and whose device 1 is sm_86."""
    fake = FakeDriver(Path(shutil.copy(fake_driver_library, tmp_path)))
    monkeypatch.setattr(runtime.driver, "_LIBRARY_NAME", str(fake.path))
    monkeypatch.setattr(loader, "_devices", {})
    monkeypatch.setattr(background, "_workers", {})
    monkeypatch.setattr(selection, "_backends", {})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    runtime.driver._library.cache_clear()
    runtime.driver._primary_context.cache_clear()
    yield fake
    runtime.driver._library.cache_clear()
    runtime.driver._primary_context.cache_clear()
