"""Builds the native module and puts it in this checkout. Needs no network.

    python scripts/build_module.py [--build DIR] [-DOPTION=VALUE ...]

Run it with the Python that runs ComfyUI, after `pip install cmake ninja nanobind`.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]


def _tool(name: str) -> str | None:
    """This Python's own copy first, even if its environment is not activated."""
    return shutil.which(
        name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )


def _main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--build", type=Path, default=_ROOT / "build" / "module", metavar="DIR")
    parser.add_argument("-D", action="append", default=[], dest="options", metavar="OPTION=VALUE")
    arguments = parser.parse_args()

    cmake, ninja = _tool("cmake"), _tool("ninja")
    if not (cmake and ninja and importlib.util.find_spec("nanobind")):
        sys.exit(f"First run: {sys.executable} -m pip install cmake ninja nanobind")

    build = str(arguments.build)
    options = [f"CMAKE_MAKE_PROGRAM={ninja}", f"Python_EXECUTABLE={sys.executable}"]
    options += ["HALO_REQUIRE_MODULE=ON", *arguments.options]
    for step in (
        ["-S", str(_ROOT), "-B", build, "-G", "Ninja", *(f"-D{option}" for option in options)],
        ["--build", build],
        ["--install", build, "--prefix", str(_ROOT)],
    ):
        if status := subprocess.run([cmake, *step]).returncode:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(_main())
