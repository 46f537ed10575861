"""Turns the table of variants into translation units, and a plan for CMake to include.

    generate.py families
    generate.py units --nvcc PATH --out DIR [--caps LIST] [--families NAME ...]

A file is rewritten only when its text changes, so that the build recompiles only what it must.
"""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).resolve().parents[1]


def _load(folder: str, name: str) -> ModuleType:
    """Imports a module without the ``__init__`` of its folder, which may need torch."""
    package = f"halo_build_{folder}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(_ROOT / folder)]
    return importlib.import_module(f"{package}.{name}")


_architectures = _load("cmake", "architectures")
_sources = _load("kernels_native", "catalog.sources")
_variants = _load("kernels_native", "catalog.variants")


def _write(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def _unit(name: str, source: str) -> str:
    # The digest lives beside the code that it describes, so an edit does not touch the binding.
    # It also keeps ccache from missing an edit that only one architecture's preprocessor sees.
    return (
        f"{source}\n"
        f'extern "C" const void* {name}_entry() {{ return (const void*){name}; }}\n'
        f'extern "C" const char* {name}_digest() {{ return "{_sources.digest(source)}"; }}\n'
    )


def _generate(out: Path, capabilities: list[int], origin: str, groups: list[str]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    plan = [
        f"set(HALO_ARCHITECTURES {' '.join(map(str, capabilities))})",
        f"set(HALO_ARCHITECTURES_ORIGIN [[{origin}]])",
        f"set(HALO_DEVICE_OPTIONS {' '.join(_sources.OPTIONS)})",
    ]
    table = []
    for name, variant in _variants.VARIANTS.items():
        images = _architectures.images(
            capabilities, variant.min_capability, variant.architecture_specific
        )
        if images and variant.group in groups:
            _write(out / f"{name}.cu", _unit(name, variant.source()))
            plan.append(f"list(APPEND HALO_VARIANTS_{variant.group} {name})")
            plan.append(f"set(HALO_GENCODE_{name} {' '.join(map(_architectures.gencode, images))})")
            quoted = ", ".join(f'"{image}"' for image in images)
            table.append(f'HALO_VARIANT({name}, "{variant.group}", {quoted})')
    _write(out / "plan.cmake", "\n".join(plan) + "\n")
    _write(out / "variants.inc", "\n".join(table) + "\n")


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("families", help="print the kernel groups as a CMake list")
    units = commands.add_parser("units", help="write the units and the plan")
    units.add_argument("--nvcc", required=True)
    units.add_argument("--out", required=True, type=Path)
    units.add_argument("--caps", default="")
    units.add_argument("--families", nargs="*", default=_variants.KERNEL_GROUPS)
    arguments = parser.parse_args()

    if arguments.command == "families":
        print(";".join(_variants.KERNEL_GROUPS), end="")
        return
    listing = subprocess.check_output([arguments.nvcc, "--list-gpu-code"], text=True)
    try:
        resolved = _architectures.resolve(
            arguments.caps, os.environ, _architectures.parse_gpu_codes(listing)
        )
    except _architectures.ArchitectureError as error:
        sys.exit(str(error))
    _generate(arguments.out, resolved.capabilities, resolved.origin, arguments.families)


if __name__ == "__main__":
    _main()
