"""Compiles a variant with the NVRTC library that every CUDA build of torch brings along."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from ..catalog import Variant, sources
from . import disk_cache, driver

#: Where a library lies under site-packages: Windows torch, then NVIDIA's CUDA 13 and 12 wheels.
_FOLDERS = ("torch/lib", "nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib")

_ERROR_OUT_OF_MEMORY = 1

_STRINGS = POINTER(c_char_p)
_SIGNATURES: dict[str, tuple[type, ...]] = {
    "nvrtcVersion": (POINTER(c_int), POINTER(c_int)),
    "nvrtcGetNumSupportedArchs": (POINTER(c_int),),
    "nvrtcGetSupportedArchs": (POINTER(c_int),),
    "nvrtcCreateProgram": (POINTER(c_void_p), c_char_p, c_char_p, c_int, _STRINGS, _STRINGS),
    "nvrtcCompileProgram": (c_void_p, c_int, _STRINGS),
    "nvrtcDestroyProgram": (POINTER(c_void_p),),
    "nvrtcGetProgramLogSize": (c_void_p, POINTER(c_size_t)),
    "nvrtcGetProgramLog": (c_void_p, c_char_p),
    "nvrtcGetCUBINSize": (c_void_p, POINTER(c_size_t)),
    "nvrtcGetCUBIN": (c_void_p, c_char_p),
    "nvrtcGetPTXSize": (c_void_p, POINTER(c_size_t)),
    "nvrtcGetPTX": (c_void_p, c_char_p),
}


class NvrtcError(RuntimeError):
    """NVRTC is missing, or did not compile a kernel."""


class Compiled(NamedTuple):
    """A cubin or PTX for the driver to load, and what the compiler said."""

    image: bytes
    log: str


def _strings(texts: Iterable[str]) -> ctypes.Array[c_char_p]:
    encoded = [text.encode() for text in texts]
    return (c_char_p * len(encoded))(*encoded)


def _file_names(major: int, platform: str) -> tuple[str, str]:
    """The library's name, and a pattern for that of its built-ins."""
    if platform == "win32":
        return f"nvrtc64_{major}0_0.dll", f"nvrtc-builtins64_{major}*.dll"
    return f"libnvrtc.so.{major}", f"libnvrtc-builtins.so.{major}.*"


def locate(major: int, roots: Iterable[Path], platform: str = sys.platform) -> list[str]:
    """The files to load, in order, for CUDA ``major``, looking in these site-packages folders."""
    library, builtins = _file_names(major, platform)
    for root in roots:
        for pattern in _FOLDERS:
            folder = root / pattern.format(major=major)
            if (folder / library).is_file():
                # NVRTC opens its built-ins by bare name, which works once they are loaded.
                return [*map(str, sorted(folder.glob(builtins))), str(folder / library)]
    # A conda or system torch leaves the library to the system's search path.
    return [library]


class Nvrtc:
    """One NVRTC library. Any number of threads may compile at once."""

    def __init__(self, files: list[str]) -> None:
        try:
            *self._builtins, self._library = map(ctypes.CDLL, files)
            for name, argument_types in _SIGNATURES.items():
                getattr(self._library, name).argtypes = argument_types
        except (OSError, AttributeError) as error:
            raise NvrtcError(f"NVRTC did not load ({error})") from error
        self._library.nvrtcGetErrorString.restype = c_char_p
        self.path = files[-1]

        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = f"{major.value}.{minor.value}"
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        capabilities = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", capabilities)
        self.capabilities: tuple[int, ...] = tuple(capabilities)

    def architecture(self, variant: Variant, capability: int) -> str | None:
        """What to compile for a card: machine code, or PTX for one newer than this compiler."""
        known = [
            target
            for target in self.capabilities
            if target <= capability
            and variant.runs_on(target)
            and (target == capability or target not in driver.TEGRA_CAPABILITIES)
        ]
        if not known or not variant.runs_on(capability):
            return None
        nearest = max(known)
        if variant.architecture_specific:
            return f"sm_{nearest}a"
        return f"{'sm' if driver.runs_machine_code(capability, nearest) else 'compute'}_{nearest}"

    def image(self, variant: Variant, architecture: str) -> tuple[bytes, bool]:
        """A variant's code, and whether it had to be compiled because the cache lacked it."""
        key = self._key(variant, architecture)
        with disk_cache.lock(key):
            if (cached := disk_cache.find(key)) is not None:
                return cached, False
            image = self.compile(variant, architecture).image
            disk_cache.keep(key, image)
        return image, True

    def is_cached(self, variant: Variant, architecture: str) -> bool:
        return disk_cache.read(self._key(variant, architecture)) is not None

    def _key(self, variant: Variant, architecture: str) -> str:
        """Nothing of the card, the driver or a path, so a cache can be made on another machine."""
        source = sources.digest(variant.source())
        return f"nvrtc {self.version} {' '.join(_options(architecture))} {source}"

    def compile(self, variant: Variant, architecture: str, *extra_options: str) -> Compiled:
        """Compiles a variant, without the cache."""
        unit = variant.source()
        # Headers go in as text: NVRTC then opens no path, whatever characters the pack's has.
        headers = sources.headers(unit)
        program = c_void_p()
        self._call(
            "nvrtcCreateProgram",
            byref(program),
            unit.encode(),
            f"{variant.name}.cu".encode(),
            len(headers),
            _strings(headers.values()),
            _strings(headers),
        )
        try:
            options = _strings((*_options(architecture), *extra_options))
            code = self._library.nvrtcCompileProgram(program, len(options), options)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if code:
                raise _error_type(code)(
                    f"NVRTC {self.version} did not compile {variant.name} for {architecture} "
                    f"({self._error_name(code)}): {log.strip()}"
                )
            kind = "CUBIN" if architecture.startswith("sm_") else "PTX"
            return Compiled(self._output(program, kind), log)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, output)
        return output.raw

    def _error_name(self, code: int) -> str:
        return self._library.nvrtcGetErrorString(code).decode()

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise _error_type(code)(f"{name} failed: {self._error_name(code)}")


def _error_type(code: int) -> type[Exception]:
    """A lack of memory passes, so it must not switch a kernel off as an NvrtcError does."""
    return MemoryError if code == _ERROR_OUT_OF_MEMORY else NvrtcError


def _options(architecture: str) -> tuple[str, ...]:
    # Unlike nvcc, NVRTC takes a generic lambda for host code unless told that there is none.
    return (*sources.OPTIONS, "-default-device", f"--gpu-architecture={architecture}")
