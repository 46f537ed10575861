"""The ``HALO_*`` variables (docs/troubleshooting.md). Each is read anew on every call."""

from __future__ import annotations

import os
import sys
from pathlib import Path

#: Fastest first. "cudnn" is our norm and frame kernels around torch's convolution.
BACKENDS = ("wgmma", "mma", "cudnn", "torch")
_ROUTES = ("module", "nvrtc")


class SettingError(ValueError):
    """A variable has a value that means nothing. The message lists those that do."""


def _flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def _one_of(name: str, values: tuple[str, ...]) -> str | None:
    # cmd.exe keeps the space in "set NAME=value && ...".
    given = os.environ.get(name, "")
    value = given.strip().lower()
    if value and value not in values:
        listed = f"{', '.join(values[:-1])} or {values[-1]}"
        raise SettingError(f"{name} is {given!r}; use {listed}, or unset it")
    return value or None


def backend() -> str | None:
    """The fastest back end that may be taken, if the user has named one."""
    return _one_of("HALO_BACKEND", BACKENDS)


def compile_route() -> str | None:
    """The only route by which kernels may come, if the user has named one."""
    return _one_of("HALO_COMPILE_ROUTE", _ROUTES)


def kernels_disabled() -> bool:
    return _flag("HALO_DISABLE_KERNELS")


def force_fp16_accumulate() -> bool:
    """Whether fp16 sums, when asked for, are used without timing them."""
    return _flag("HALO_FORCE_FP16_ACCUMULATE")


def kernel_cache() -> Path:
    """``HALO_KERNEL_CACHE``, or else a folder in the user's cache."""
    if chosen := os.environ.get("HALO_KERNEL_CACHE"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    # Unlike Path.home(), expanduser does not raise for a container's user who has no home.
    return Path(base or os.path.expanduser("~/.cache")) / "comfyui-halo" / "kernels"


def selection() -> tuple[str | None, ...]:
    """The text of every variable that the choice of a back end depends on, as a key for it."""
    names = ("HALO_BACKEND", "HALO_COMPILE_ROUTE", "HALO_DISABLE_KERNELS")
    return tuple(map(os.environ.get, names))


def given() -> dict[str, str]:
    """Every variable that is set, as it was typed."""
    return {name: value for name, value in os.environ.items() if name.startswith("HALO_")}
