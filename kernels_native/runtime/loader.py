"""Gets each kernel onto a card: from the built module where that fits, otherwise through NVRTC.

The choice is made for each variant, so a slim or partly stale module still serves what it can.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import settings
from ..catalog import VARIANTS, Variant
from ..log import log
from . import driver, nvrtc, prebuilt

_BUILT = "built module"
_MAX_COMPILE_THREADS = 16


class KernelUnavailable(RuntimeError):
    """No route can supply a kernel. The message says why, and what to do about it."""


@dataclass(frozen=True)
class Choice:
    """Where one variant comes from on one card."""

    #: "built module" or "NVRTC 13.0"; None when the variant is unavailable.
    route: str | None
    architecture: str = ""
    #: Why the built module is not used, or why nothing is.
    reason: str = ""


@functools.cache
def compiler() -> nvrtc.Nvrtc:
    """The NVRTC of torch's own CUDA release, which the driver is known to run."""
    if reason := driver.foreign_platform():
        raise nvrtc.NvrtcError(reason)
    if not torch.version.cuda:
        raise nvrtc.NvrtcError("this torch has no CUDA, and so no NVRTC")
    major = int(torch.version.cuda.split(".")[0])
    roots = [Path(torch.__file__).parents[1], *map(Path, filter(None, sys.path))]
    return nvrtc.Nvrtc(nvrtc.locate(major, roots))


def _open_card(device_index: int) -> tuple[driver.Card, int]:
    if reason := driver.foreign_platform():
        raise KernelUnavailable(reason)
    if not torch.version.cuda:
        raise KernelUnavailable("this torch has no CUDA; install a build for CUDA 12 or later")
    if int(torch.version.cuda.split(".")[0]) < 12:
        raise KernelUnavailable(
            f"this torch is built for CUDA {torch.version.cuda}; install one for CUDA 12 or later"
        )
    try:
        return driver.card(device_index), driver.version()
    except driver.DriverError as error:
        raise KernelUnavailable(f"{error}; install or update the NVIDIA driver") from error


class _Device:
    """The choices made and the kernels loaded for one card."""

    def __init__(self, index: int, forced_route: str | None) -> None:
        self.index = index
        self.forced_route = forced_route
        self.functions: dict[str, int] = {}
        self.lock = threading.Lock()
        self.card, self._driver_version = _open_card(index)
        self.choices = {name: self._choose(variant) for name, variant in VARIANTS.items()}

    @functools.cached_property
    def driver_release(self) -> str:
        return f"{driver.release()} for CUDA {self._driver_version}"

    def _choose(self, variant: Variant) -> Choice:
        capability = self.card.capability
        if not variant.runs_on(capability):
            later = "" if variant.architecture_specific else " or later"
            need = f"the {variant.group} kernels need sm_{variant.min_capability}{later}"
            return Choice(None, reason=f"{need}, and {self.card.name} is sm_{capability}")
        if self.forced_route == "nvrtc":
            return self._choose_nvrtc(variant, "HALO_COMPILE_ROUTE is nvrtc")
        try:
            return Choice(_BUILT, prebuilt.architecture(variant, capability, self._driver_version))
        except prebuilt.BuiltModuleError as error:
            return self._choose_nvrtc(variant, str(error))

    def _choose_nvrtc(self, variant: Variant, why_not_built: str) -> Choice:
        if self.forced_route == "module":
            advice = "unset HALO_COMPILE_ROUTE to compile with NVRTC, or build the module"
            return Choice(None, reason=f"{why_not_built}; {advice} (docs/building.md)")
        try:
            library = compiler()
        except nvrtc.NvrtcError as error:
            return _no_route(why_not_built, str(error))
        architecture = library.architecture(variant, self.card.capability)
        if architecture is None:
            problem = f"NVRTC {library.version} cannot compile for sm_{self.card.capability}"
            return _no_route(why_not_built, problem)
        return Choice(f"NVRTC {library.version}", architecture, why_not_built)

    def load(self, names: Iterable[str]) -> None:
        """Loads all of ``names`` that can be loaded. ``choices`` then says why any other is not."""
        with self.lock:
            pending = [name for name in dict.fromkeys(names) if name not in self.functions]
            pending = [name for name in pending if self.choices[name].route]
            if not pending:
                return
            with driver.context(self.index):
                for name in pending:
                    if self.choices[name].route == _BUILT:
                        self._load_built(VARIANTS[name])
                left = [n for n in pending if n not in self.functions and self.choices[n].route]
                if left:
                    self._load_compiled(left)

    def _load_built(self, variant: Variant) -> None:
        try:
            self._adopt(variant.name, prebuilt.function(variant))
        except (prebuilt.BuiltModuleError, driver.DriverError) as error:
            log.warning("Halo: %s.", error)
            self.choices[variant.name] = self._choose_nvrtc(variant, str(error))

    def _load_compiled(self, names: list[str]) -> None:
        start = time.perf_counter()
        threads = min(len(names), os.cpu_count() or 1, _MAX_COMPILE_THREADS)
        with ThreadPoolExecutor(threads, "halo-nvrtc") as pool:
            jobs = {
                name: pool.submit(compiler().image, VARIANTS[name], self.choices[name].architecture)
                for name in names
            }
        compiled = []
        for name, job in jobs.items():
            try:
                image, is_new = job.result()
                self._adopt(name, driver.load_function(image, name))
            except (nvrtc.NvrtcError, driver.DriverError) as error:
                self.choices[name] = _no_route(self.choices[name].reason, str(error))
                log.warning("Halo: %s is off: %s.", name, self.choices[name].reason)
            else:
                if is_new:
                    compiled.append(self.choices[name])
        if compiled:
            log.info(
                "Halo: compiled %d kernel(s) with %s in %.1f s, since %s.",
                len(compiled),
                compiled[0].route,
                time.perf_counter() - start,
                compiled[0].reason,
            )

    def _adopt(self, name: str, handle: int) -> None:
        driver.allow_shared_memory(handle, self.card.shared_bytes)
        self.functions[name] = handle


def _no_route(why_not_built: str, why_not_nvrtc: str) -> Choice:
    advice = (
        "update the NVIDIA driver and reinstall a CUDA build of torch, which includes NVRTC, "
        "or build the module (docs/building.md)"
    )
    return Choice(None, reason=f"{why_not_built}, and {why_not_nvrtc}; {advice}")


#: By index and forced route. A string is why that card can have no kernel at all.
_devices: dict[tuple[int, str | None], _Device | str] = {}


def _device(index: int) -> _Device:
    if settings.kernels_disabled():
        raise KernelUnavailable("HALO_DISABLE_KERNELS is set; unset it to use the native kernels")
    try:
        key = (index, settings.compile_route())
    except settings.SettingError as error:
        raise KernelUnavailable(str(error)) from error
    if key not in _devices:
        # Of threads that race here, all go on with the first one's.
        try:
            _devices.setdefault(key, _Device(*key))
        except KernelUnavailable as error:
            _devices.setdefault(key, str(error))
    if isinstance(found := _devices[key], str):
        raise KernelUnavailable(found)
    return found


def index_of(device: torch.device) -> int:
    """Plain "cuda" is the calling thread's current card."""
    if device.type == "cuda" and device.index is None:
        return torch.cuda.current_device()
    return device.index or 0


def usable_card(device_index: int) -> driver.Card:
    """Raises KernelUnavailable where no kernel can run at all."""
    return _device(device_index).card


def identity(names: Iterable[str], device_index: int) -> str:
    """All but the pack's own source that a finding about these variants depends on."""
    device = _device(device_index)
    parts = [str(device.card), device.driver_release, torch.__version__]
    for name in names:
        choice = device.choices[name]
        toolkit = f" by CUDA {prebuilt.library().cuda_version}" if choice.route == _BUILT else ""
        parts.append(f"{name} from {choice.route}{toolkit} for {choice.architecture}")
    return "/".join(parts)


def prepare(names: Iterable[str], device_index: int) -> None:
    """Loads several variants, compiling in parallel. Raises for the first that is unavailable."""
    device = _device(device_index)
    names = list(names)
    device.load(names)
    for name in names:
        if name not in device.functions:
            raise KernelUnavailable(device.choices[name].reason)


def wait_for_loads(device_index: int) -> None:
    """Returns once no other thread is loading kernels onto this card."""
    with _device(device_index).lock:
        pass


def function(name: str, device_index: int) -> int:
    """A variant's CUfunction, allowed all of the card's shared memory."""
    functions = _device(device_index).functions
    if name not in functions:
        prepare([name], device_index)
    return functions[name]


def choices(device_index: int) -> dict[str, Choice]:
    """Where each variant comes from, or would. Compiles and loads nothing."""
    try:
        return dict(_device(device_index).choices)
    except KernelUnavailable as error:
        return dict.fromkeys(VARIANTS, Choice(None, reason=str(error)))


def uncompiled(device_index: int) -> list[str]:
    """The variants that NVRTC would have to compile, because the cache lacks them."""
    return [
        name
        for name, choice in choices(device_index).items()
        if choice.route not in (None, _BUILT)
        and not compiler().is_cached(VARIANTS[name], choice.architecture)
    ]


def route(device_index: int) -> str:
    """The routes in use: "built module", "NVRTC 13.0", both joined by "and", or "none"."""
    routes = {choice.route for choice in choices(device_index).values() if choice.route}
    return " and ".join(sorted(routes, key=str.lower)) or "none"
