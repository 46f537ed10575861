"""A fake CUDA driver and a private cache, so that all but a kernel's run is tested with no GPU."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent))
sys.path.append(str(Path(__file__).parents[2] / "cmake"))

from build_support import FakeDriver

from comfy_halo.kernels_native.runtime import driver as driver_module
from comfy_halo.kernels_native.runtime import loader


@pytest.fixture(autouse=True)
def kernel_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty kernel cache, and none of the user's switches."""
    monkeypatch.setenv("HALO_KERNEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HALO_DISABLE_KERNELS", raising=False)
    monkeypatch.delenv("HALO_COMPILE_ROUTE", raising=False)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def fake_driver_library(tmp_path_factory: pytest.TempPathFactory) -> Path:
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
    fake_driver_library: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> Iterator[FakeDriver]:
    """Puts the pack on a fake driver, whose device 0 is sm_90 and whose device 1 is sm_86."""
    fake = FakeDriver(Path(shutil.copy(fake_driver_library, tmp_path)))
    monkeypatch.setattr(driver_module, "_LIBRARY_NAME", str(fake.path))
    monkeypatch.setattr(loader, "_devices", {})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    driver_module._library.cache_clear()
    driver_module._primary_context.cache_clear()
    yield fake
    driver_module._library.cache_clear()
    driver_module._primary_context.cache_clear()
