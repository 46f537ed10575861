"""Which architectures to build for, and the nvcc flags that follow."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

ALL = (75, 80, 86, 89, 90, 100, 120)
#: Not 75, which would leave out the tensor-core kernels and their bf16.
FALLBACK = 80
#: Their machine code is theirs alone, so none of them stands in for another card.
TEGRA = (72, 87, 88, 101, 110)

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
# Suffixes are accepted and ignored: each kernel gets "a" and PTX according to its own needs.
_SPELLING = re.compile(r"(?:sm|compute)?[_-]?(\d{1,2})\.?(\d)[af]?(?:\+ptx|-real|-virtual)?")


class ArchitectureError(ValueError):
    """The request names something that cannot be built."""


class Resolved(NamedTuple):
    capabilities: list[int]
    #: Where the list came from, for the build's log.
    origin: str


def parse_gpu_codes(listing: str) -> list[int]:
    """The capabilities in the output of ``nvcc --list-gpu-code`` that any kernel can use."""
    return sorted({c for c in map(int, re.findall(r"sm_(\d+)", listing)) if c >= ALL[0]})


def parse(text: str, known: Collection[int], origin: str) -> list[int]:
    """A list as people type it, such as ``8.6, sm_89; 90`` or ``all``."""
    capabilities: set[int] = set()
    for word in re.findall(r"[^\s,;\"']+", text) or [text]:
        if word.lower() == "all":
            capabilities.update(c for c in ALL if c in known)
        elif (match := _SPELLING.fullmatch(word.lower())) and int(match[1] + match[2]) in known:
            capabilities.add(int(match[1] + match[2]))
        else:
            raise ArchitectureError(
                f"{origin} names {word!r}, which cannot be built with this compiler. "
                f"Valid: {', '.join(map(str, known))}, or all."
            )
    return sorted(capabilities)


def ask_driver(library: str = _DRIVER) -> list[int]:
    """The capability of each card here; none if there is no working driver."""
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return []
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        10 * major.value + minor.value
        for index in range(count.value)
        if not driver.cuDeviceGet(ctypes.byref(device), index)
        and not driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        and not driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    ]


def resolve(
    option: str,
    environment: Mapping[str, str],
    known: Collection[int],
    cards: Callable[[], list[int]] = ask_driver,
) -> Resolved:
    """The first that is set of the CMake option and the two variables, or else the cards here."""
    requests = {
        "HALO_COMPUTE_CAPS": option,
        "CUDA_COMPUTE_CAPS": environment.get("CUDA_COMPUTE_CAPS", ""),
        "CUDA_COMPUTE_CAP": environment.get("CUDA_COMPUTE_CAP", ""),
    }
    for origin, text in requests.items():
        if text.strip():
            return Resolved(parse(text, known, origin), f"from {origin}")

    present = cards()
    # A card newer than this nvcc runs the PTX of the newest architecture below it.
    usable = {
        max(c for c in known if c == card or (c < card and c not in TEGRA))
        for card in present
        if card >= min(known)
    }
    if usable:
        names = ", ".join(f"sm_{card}" for card in present)
        return Resolved(sorted(usable), f"the driver reports {names}")
    problem = f"no card here is sm_{min(known)} or later" if present else "no driver answered"
    return Resolved([FALLBACK], f"a fallback, since {problem}; set CUDA_COMPUTE_CAPS to choose")


def images(capabilities: Collection[int], lowest: int, architecture_specific: bool) -> list[str]:
    """What one kernel is built as: code for each architecture it runs on, and the lowest's PTX."""
    if architecture_specific:
        # No later card could use this PTX.
        return [f"sm_{lowest}a"] if lowest in capabilities else []
    supported = sorted(c for c in capabilities if c >= lowest)
    return [f"sm_{c}" for c in supported] + [f"compute_{c}" for c in supported[:1]]


def gencode(image: str) -> str:
    # ccache takes the short form, -gencode, for a debug flag, and then misses in other checkouts.
    return f"--generate-code=arch={image.replace('sm_', 'compute_')},code={image}"
