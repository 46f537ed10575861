"""Runs the GPU tests and memcheck, and records which device code passed them.

Further arguments go to pytest. With --stale it needs no GPU: it names the kernels that have changed
since, and exits with 1 if there are any.
"""

from __future__ import annotations

import argparse
import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_RECORD = _ROOT / "tests" / "passed_on_gpu.json"
sys.path.insert(0, str(_ROOT / "tests" / "support"))

import halo_support  # noqa: E402

_PYTEST = (sys.executable, "-m", "pytest", "-m", "gpu", "-q")
_MEMCHECK = ("compute-sanitizer", "--error-exitcode", "1", "--kernel-name", "kns=halo_")
# The self-test takes every kernel down every path, on inputs small enough for memcheck.
_SELF_TEST = "tests/kernels_native/dispatch/test_selftest.py"


def digests() -> dict[str, str]:
    halo_support.load_pack()
    from comfy_halo.kernels_native.catalog import sources
    from comfy_halo.kernels_native.catalog.variants import VARIANTS

    return {name: sources.digest(variant.source()) for name, variant in VARIANTS.items()}


def report_stale() -> int:
    record = json.loads(_RECORD.read_text(encoding="utf-8"))
    stale = [name for name, digest in digests().items() if record["kernels"].get(name) != digest]
    passed = f"passed on an {record['card']} on {record['date']}"
    if stale:
        print(f"STALE: these kernels have changed since they {passed}: {', '.join(stale)}.")
        print("Run scripts/gpu_check.py on a Hopper card, and commit its record.")
    else:
        print(f"All device code is what {passed}.")
    return int(bool(stale))


def check(pytest_arguments: list[str]) -> int:
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("This needs a Hopper card, which alone can run every kernel.")
    kernels = digests()
    # Torch's allocator cache would hide an overrun.
    uncached = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    memcheck = subprocess.Popen([*_MEMCHECK, *_PYTEST, _SELF_TEST], cwd=_ROOT, env=uncached)
    tests = subprocess.run([*_PYTEST, *pytest_arguments], cwd=_ROOT, check=False)
    if memcheck.wait() or tests.returncode:
        print(f"Not recorded: pytest gave {tests.returncode}, and memcheck {memcheck.returncode}.")
        return 1
    record = {
        "card": torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "torch": torch.__version__,
        "pytest_arguments": pytest_arguments,
        "kernels": kernels,
    }
    _RECORD.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    print(f"Recorded in {_RECORD.relative_to(_ROOT)}.")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stale", action="store_true", help="only compare with the record")
    arguments, others = parser.parse_known_args()
    return report_stale() if arguments.stale else check(others)


if __name__ == "__main__":
    sys.exit(main())
