"""Helpers for the tests of the build and of the two routes to a kernel."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from halo_support import ROOT

NVCC = shutil.which("nvcc")
needs_linux = pytest.mark.skipif(sys.platform == "win32", reason="needs Linux's tool chain")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs nvcc on the PATH")


def run(*command: object, cwd: Path | None = None, status: int = 0, **variables: str | None) -> str:
    """Runs a command, checks its exit status, and returns its output. None unsets a variable."""
    environment = {k: v for k, v in (os.environ | variables).items() if v is not None}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout[-6000:]
    return done.stdout


def copy_checkout(destination: Path) -> Path:
    """A new git repository of the working tree as it is now, without what git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", "--quiet", cwd=destination)
    run(*git, "add", ".", cwd=destination)
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "Copy", cwd=destination)
    return destination


def make_venv(folder: Path) -> Path:
    """The Python of a new environment that sees this one's packages, and cannot change them."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site_packages,) = folder.glob("lib/*/site-packages")
    outer = [*site.getsitepackages(), str(Path(torch.__file__).parents[1])]
    (site_packages / "outer.pth").write_text("\n".join(outer))
    return folder / "bin" / "python"


def without_nvcc(scratch: Path) -> dict[str, str | None]:
    """Environment variables under which no CUDA toolkit is to be found."""
    folders = []
    for index, folder in enumerate(map(Path, os.get_exec_path())):
        if (folder / "nvcc").exists():
            shadow = scratch / f"path{index}"
            shadow.mkdir()
            for program in folder.iterdir():
                if program.name != "nvcc":
                    (shadow / program.name).symlink_to(program)
            folder = shadow
        folders.append(str(folder))
    return {"PATH": os.pathsep.join(folders), "CUDA_HOME": None, "CUDA_PATH": None}


def images_in(binary: Path) -> dict[str, set[str]]:
    """What NVIDIA's cuobjdump finds for each kernel in a binary, such as sm_86 and compute_80."""
    # A toolkit installed from wheels has no cuobjdump, but Triton, which torch brings, does.
    bundled = Path(torch.__file__).parents[1] / "triton/backends/nvidia/bin"
    tool = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=bundled)
    if not tool:
        pytest.skip("needs cuobjdump")
    found: dict[str, set[str]] = {}
    for flag, prefix, entry in (
        ("--dump-resource-usage", "sm", r"Function (\w+):"),
        ("--dump-ptx", "compute", r"\.entry (\w+)\("),
    ):
        _, *parts = re.split(r"^arch = sm(_\w+)$", run(tool, flag, binary), flags=re.MULTILINE)
        for architecture, text in zip(parts[::2], parts[1::2], strict=True):
            for name in re.findall(entry, text):
                found.setdefault(name, set()).add(prefix + architecture)
    return found
