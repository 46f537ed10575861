"""Compiles every kernel for the named cards into the kernel cache. It needs no GPU and no nvcc.

    python scripts/compile_kernels.py 86 89 120

Run it with the Python that runs ComfyUI, and with the same HALO_KERNEL_CACHE. It exits with 1
unless the cache then holds every kernel.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(_ROOT), str(_ROOT / "cmake")]

import architectures  # noqa: E402

from kernels_native import settings  # noqa: E402
from kernels_native.catalog import VARIANTS  # noqa: E402
from kernels_native.runtime import loader  # noqa: E402
from kernels_native.runtime.nvrtc import Nvrtc, NvrtcError  # noqa: E402

_MAX_THREADS = 16


def _compile(nvrtc: Nvrtc, name: str, architecture: str) -> bool:
    """Whether the cache lacked it."""
    _, is_new = nvrtc.image(VARIANTS[name], architecture)
    if not nvrtc.is_cached(VARIANTS[name], architecture):
        raise OSError(f"{name} could not be stored in {settings.kernel_cache()}")
    return is_new


def _main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cards", nargs="+", metavar="CAPABILITY", help="such as 89, 8.9 or sm_89, or all"
    )
    arguments = parser.parse_args()
    try:
        nvrtc = loader.compiler()
    except NvrtcError as error:
        sys.exit(f"{error}. Install a build of torch for CUDA 12 or later, which includes NVRTC.")
    known = [each for each in nvrtc.capabilities if each >= architectures.ALL[0]]
    try:
        capabilities = architectures.parse(" ".join(arguments.cards), known, "the list")
    except architectures.ArchitectureError as error:
        parser.error(str(error))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for capability in capabilities:
            start = time.perf_counter()
            targets = {name: nvrtc.architecture(v, capability) for name, v in VARIANTS.items()}
            jobs = [(nvrtc, name, target) for name, target in targets.items() if target]
            try:
                new = sum(pool.map(lambda job: _compile(*job), jobs))
            except (NvrtcError, OSError) as error:
                sys.exit(f"sm_{capability}: {error}")
            done = f"{new} compiled in {time.perf_counter() - start:.0f} s"
            print(f"sm_{capability}: {len(jobs)} kernels, {done}", flush=True)
    print(f"The cache for NVRTC {nvrtc.version} is {settings.kernel_cache().absolute()}")
    return 0


if __name__ == "__main__":
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may be beyond the locale
    sys.exit(_main())
