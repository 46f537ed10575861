"""Compiles the runtime and each variant with g++, and keeps them by the digest of their source."""

import functools
import hashlib
import platform
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import torch
from halo_support.host import cache_directory

from .translate import translate

_SOURCES = Path(__file__).parent / "csrc"
_OLDEST_COMPILER = 12
_EXTENSIONS = ("avx2", "fma", "f16c")
_COMMON = ("-std=c++17", "-fPIC", "-shared", "-fno-strict-aliasing", "-fno-math-errno")
_COMMON += tuple(f"-m{name}" for name in _EXTENSIONS)
# A shadow stack would refuse the fibers' returns.
_RUNTIME = (
    "-O3",
    "-fcf-protection=none",
    "-fno-semantic-interposition",
    "-Wl,-Bsymbolic-functions",
)
_KERNEL = (
    *("-O1", "-g1", "-w", "-fno-plt", "-fno-gnu-unique", "-fvisibility-inlines-hidden"),
    "-fsanitize=kernel-address,bounds-strict,integer-divide-by-zero",
    "--param=asan-instrumentation-with-call-threshold=0",
)
_ENTRY = """
extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char _edata[] __attribute__((visibility("hidden")));
using Emulated = {kernel};
extern "C" const emu::Kernel emu_kernel = {{
    [](const void* params) {{ {name}(*static_cast<const Emulated::Params*>(params)); }},
    sizeof(Emulated::Params), Emulated::kThreads, __ehdr_start, _edata}};
"""


@functools.cache
def _compiler_version() -> str:
    return _compile("-dumpfullversion", "-dumpversion").strip()


@functools.cache
def unavailable() -> str | None:
    """Why kernels cannot be emulated on this machine, or None."""
    # ComfyUI would take the real card, and meet the emulator's parts of torch.cuda on it.
    if torch.cuda.is_available():
        return "the emulator needs the GPU hidden: set CUDA_VISIBLE_DEVICES to nothing"
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the emulator needs Linux on x86-64"
    if not set(_EXTENSIONS) <= set(Path("/proc/cpuinfo").read_text().split()):
        return f"the emulator needs a CPU with {', '.join(_EXTENSIONS)}"
    if not shutil.which("g++") or int(_compiler_version().split(".")[0]) < _OLDEST_COMPILER:
        return f"the emulator needs g++ {_OLDEST_COMPILER} or later"
    return None


def _compile(*arguments: object, source: str = "", folder: Path = _SOURCES) -> str:
    command = ["nice", "g++", *map(str, arguments)]
    done = subprocess.run(command, input=source, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        # Not a RuntimeError, which the product would take for a failed kernel and work around.
        raise OSError(f"g++ failed:\n{done.stderr[:6000]}")
    return done.stdout


def _library(name: str, source: str, *arguments: object) -> Path:
    own = [path.read_text("utf-8") for path in sorted(_SOURCES.iterdir())]
    digest = hashlib.sha256(ascii([_compiler_version(), own, source, _COMMON, arguments]).encode())
    path = cache_directory() / "emulation" / f"{name}-{digest.hexdigest()[:24]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        _compile(*_COMMON, *arguments, "-o", draft, source=source)
        draft.replace(path)
    return path


@functools.cache
def runtime() -> Path:
    units = "".join(f'#include "{path.name}"\n' for path in sorted(_SOURCES.glob("*.cpp")))
    return _library("runtime", units, *_RUNTIME, "-xc++", "-")


@functools.cache
def kernel(variant, headers: Path, capability: int) -> Path:
    """A variant of the product's table, from the device code in ``headers``, for one card."""
    options = "-E", "-std=c++17", "-nostdinc", "-I.", f"-D__CUDA_ARCH__={10 * capability}"
    unit = translate(_compile(*options, "-xc++", "-", source=variant.source(), folder=headers))
    unit = '#include "ptx.h"\n' + unit + _ENTRY.format(name=variant.name, kernel=variant.kernel)
    # The default libraries would include the sanitizers' own runtimes.
    return _library(
        variant.name,
        unit,
        *_KERNEL,
        "-nodefaultlibs",
        "-xc++",
        "-",
        "-xnone",
        runtime(),
        "-lm",
        "-lc",
    )
