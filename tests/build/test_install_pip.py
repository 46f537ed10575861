"""The wheel, the sdist and a git URL: each installs outside the checkout and runs a decode."""

import json
import sys
import tarfile
from pathlib import Path

import pytest
from build_support import copy_checkout, make_venv, needs_linux, needs_nvcc, run, without_nvcc
from halo_support import comfyui_path

from comfy_halo._version import __version__
from comfy_halo.kernels_native.catalog.variants import VARIANTS

pytestmark = [pytest.mark.slow, needs_linux]


@pytest.fixture
def checkout(tmp_path):
    copy = copy_checkout(tmp_path / "ComfyUI-Halo")
    # What a build in place leaves behind, and no distribution may pick up.
    (copy / "kernels_native/_C.leftover.so").write_bytes(b"stale")
    return copy


def install_and_decode(tmp_path, *pip_arguments, **variables):
    python = make_venv(tmp_path / "venv")
    run(python, "-m", "pip", "install", *pip_arguments, cwd=tmp_path, **variables)
    (site_packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    installed = {path.name for path in site_packages.iterdir()} - {"outer.pth"}
    assert installed == {"comfy_halo", f"comfyui_halo-{__version__}.dist-info"}
    assert (site_packages / "comfy_halo/web").is_dir()
    assert not list(site_packages.rglob("*leftover*"))

    script = Path(__file__).with_name("installed_decode.py")
    output = run(python, script, cwd=tmp_path, COMFYUI_PATH=str(comfyui_path()))
    report = json.loads(output.splitlines()[-1])
    assert Path(report["file"]).is_relative_to(site_packages)
    assert not report["ran_stock"]
    assert report["error"] < 1e-4
    return report["module"]


@needs_nvcc
def test_a_wheel(checkout, tmp_path):
    pytest.importorskip("scikit_build_core")
    # sm_75 has the fewest kernels.
    command = ["pip", "wheel", "--no-build-isolation", "--wheel-dir", tmp_path, checkout]
    run(sys.executable, "-m", *command, cwd=tmp_path, CUDA_COMPUTE_CAPS="75")
    (wheel,) = tmp_path.glob("*.whl")
    module = install_and_decode(tmp_path, "--no-index", wheel)
    expected = [name for name, variant in VARIANTS.items() if variant.runs_on(75)]
    assert module == {"architectures": [75], "fresh": dict.fromkeys(expected, True)}

    command = [tmp_path / "venv/bin/python", "-m", "comfy_halo.scripts.diagnose", "--no-self-test"]
    assert "for sm_75, with" in run(*command, cwd=tmp_path)


def test_an_sdist_with_no_toolkit(checkout, tmp_path):
    pytest.importorskip("scikit_build_core")
    backend = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", backend, tmp_path, cwd=checkout)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    tracked = run("git", "ls-files", "cmake", "kernels_native", cwd=checkout).splitlines()
    assert names >= set(tracked)
    options = ["--no-index", "--no-build-isolation"]
    assert install_and_decode(tmp_path, *options, sdist, **without_nvcc(tmp_path)) is None


def test_a_git_url_with_no_toolkit(checkout, tmp_path):
    """In an isolated build, as a user's would be, so pip fetches the build's requirements."""
    url = f"git+{checkout.as_uri()}"
    assert install_and_decode(tmp_path, url, **without_nvcc(tmp_path)) is None
