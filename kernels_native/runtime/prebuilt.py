"""The optional built module, ``_C``: what it holds, and whether that suits a card."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import torch

from ..catalog import Variant, sources
from . import driver


class BuiltModuleError(RuntimeError):
    """The module is absent, or cannot give this kernel to this card."""


@functools.cache
def _import() -> Any:
    """The module, or the reason why there is none."""
    if importlib.util.find_spec(".._C", __package__) is None:
        return "there is no built module"
    try:
        from .. import _C  # type: ignore[attr-defined]
    except ImportError as error:
        return f"the built module did not load ({error})"
    return _C


def library() -> Any:
    """The module's contents, as csrc/binding.cpp defines them."""
    found = _import()
    if isinstance(found, str):
        raise BuiltModuleError(found)
    return found


def _best_image(images: list[str], capability: int) -> str | None:
    """The image that the driver will pick: the nearest machine code, or else the nearest PTX."""
    usable = []
    for image in images:
        kind, number = image.split("_")
        target = int(number.rstrip("a"))
        if number.endswith("a"):
            runs = target == capability
        elif kind == "sm":
            runs = driver.runs_machine_code(capability, target)
        else:
            runs = target <= capability
        if runs:
            usable.append((kind == "sm", target, image))
    return max(usable)[2] if usable else None


def architecture(variant: Variant, capability: int, driver_version: int) -> str:
    """The image of a variant that a card would run. Raises if there is none that may be used."""
    built = library()
    if driver_version // 1000 < built.cuda_version // 1000:
        major = built.cuda_version // 1000
        raise BuiltModuleError(f"the built module needs a driver for CUDA {major} or later")
    if variant.group not in built.families:
        raise BuiltModuleError(f"the built module leaves out the {variant.group} kernels")
    if variant.name not in built.kernels:
        raise BuiltModuleError(f"the built module lacks {variant.name}")
    digest, images = built.kernels[variant.name]
    if digest != sources.digest(variant.source()):
        raise BuiltModuleError(f"the built module's {variant.group} kernels are out of date")
    image = _best_image(images, capability)
    if image is None:
        raise BuiltModuleError(f"the built module has no {variant.group} code for sm_{capability}")
    return image


def function(variant: Variant) -> int:
    """A variant's CUfunction in the current context."""
    try:
        return library().function(variant.name)
    except RuntimeError as error:
        if "cudaErrorMemoryAllocation" in str(error):
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. {error}") from error
        raise BuiltModuleError(f"the built module did not load {variant.name} ({error})") from error
