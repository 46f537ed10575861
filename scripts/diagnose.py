"""Says which kernels this machine runs, where they come from and why, and tests each one.

    python scripts/diagnose.py [--no-self-test]

Run it with the Python that runs ComfyUI. It exits with 1 if a kernel fails its self-test.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import platform
import sys
from collections import defaultdict
from pathlib import Path

import torch

_ROOT = Path(__file__).resolve().parents[1]


def _load_pack() -> None:
    """Imports the folder above as comfy_halo, whatever it is called."""
    if "comfy_halo" not in sys.modules:
        spec = importlib.util.spec_from_file_location("comfy_halo", _ROOT / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["comfy_halo"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["comfy_halo"])


def _show(label: str, text: object) -> None:
    print(f"{label:<15} {text}", flush=True)


def _cuda_release(number: int) -> str:
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def _describe_machine() -> None:
    from comfy_halo._version import __version__
    from comfy_halo.kernels_native import settings
    from comfy_halo.kernels_native.runtime import driver, loader, nvrtc, prebuilt

    _show("Halo", f"{__version__} in {_ROOT}")
    _show("Python", f"{platform.python_version()} on {platform.platform()}")
    _show("torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    try:
        newest = _cuda_release(driver.version())
        _show("Driver", f"{driver.release() or 'of an unknown release'}, runs up to {newest}")
    except driver.DriverError as error:
        _show("Driver", error)
    try:
        built = prebuilt.library()
    except prebuilt.BuiltModuleError as error:
        _show("Built module", error)
    else:
        architectures = " ".join(f"sm_{capability}" for capability in built.architectures)
        _show("Built module", f"{built.version}, {_cuda_release(built.cuda_version)}")
        _show("", f"for {architectures}, with {', '.join(sorted(built.families))}")
    try:
        _show("NVRTC", f"{loader.compiler().version} from {loader.compiler().path}")
    except nvrtc.NvrtcError as error:
        _show("NVRTC", error)
    _show("Kernel cache", settings.kernel_cache())
    switches = [f"{name}={value}" for name, value in settings.given().items()]
    _show("Switches", " ".join(switches) or "none set")


def _describe_card(index: int) -> None:
    from comfy_halo.kernels_native.catalog.variants import VARIANTS
    from comfy_halo.kernels_native.runtime import driver, loader

    print()
    try:
        card = driver.card(index)
    except driver.DriverError:
        _show(f"Card {index}", "none that the NVIDIA driver reports")
    else:
        shared = f"{card.shared_bytes // 1024} KB of shared memory a block"
        _show(f"Card {index}", f"{card.name}, sm_{card.capability}, {shared}")
    _show("Route", loader.route(index))
    groups: dict[loader.Choice, list[str]] = defaultdict(list)
    for name, choice in loader.choices(index).items():
        if VARIANTS[name].group not in groups[choice]:
            groups[choice].append(VARIANTS[name].group)
    for choice, names in groups.items():
        source = f"{choice.route} for {choice.architecture}" if choice.route else "off"
        _show(
            "", f"{', '.join(names)}: {source}{', since ' if choice.reason else ''}{choice.reason}"
        )


def _self_test(index: int) -> bool:
    from comfy_halo.kernels_native.dispatch import selftest
    from comfy_halo.kernels_native.runtime import loader

    if loader.route(index) == "none":
        _show("Self-test", "there is no kernel to test")
        return True
    usable = [name for name, choice in loader.choices(index).items() if choice.route]
    with contextlib.suppress(loader.KernelUnavailable):  # reported below
        loader.prepare(usable, index)
    try:
        results = selftest.run(index)
    except RuntimeError as error:
        _show("Self-test", f"did not finish: {error}")
        return False
    # A kernel that did not compile or load has just lost its route.
    results |= {
        n: c.reason for n, c in loader.choices(index).items() if n in usable and not c.route
    }
    passed = sum(failure is None for failure in results.values())
    _show("Self-test", f"{passed} of {len(results)} kernels match their reference")
    for name, failure in results.items():
        _show("", f"{name}: {'ok' if failure is None else f'FAILED: {failure}'}")
    return passed == len(results)


def _main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-self-test", action="store_true", help="compile and run nothing")
    arguments = parser.parse_args()
    _load_pack()
    _describe_machine()
    healthy = True
    for index in range(torch.cuda.device_count() or 1):
        _describe_card(index)
        if not arguments.no_self_test:
            healthy &= _self_test(index)
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(_main())
