"""A witness of a VAE's stock call, which passes over code that has no part in the result."""

from __future__ import annotations

from collections.abc import Mapping
from inspect import isfunction
from types import FrameType
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.utils

from .provenance import is_stock_function, package_of
from .witness import Witness

_REPORTING = frozenset(("logging", "warnings", "tqdm"))
#: ComfyUI's own flags choose these, to compute the same attention faster.
_ATTENTION_LIBRARIES = frozenset(("sageattention", "sageattn3", "flash_attn", "natten", "triton"))
_LOANS = ("cast_bias_weight", "uncast_bias_weight")


def shapes_no_result(namespace: Mapping[str, Any], name: str) -> bool:
    """Whether a module's function only manages memory, reports progress or lends a weight.

    Many packs wrap the first two kinds. Halo borrows weights through ComfyUI's own functions too,
    so whatever those call, such as a LoRA, acts on both sides.
    """
    if namespace is vars(comfy.model_management):
        return not name.startswith("cast_to") or is_stock_function(namespace[name])
    if namespace is vars(comfy.ops) and name in _LOANS:
        return is_stock_function(namespace[name])
    return package_of(namespace) in _REPORTING


class VaeWitness(Witness):
    def __enter__(self) -> VaeWitness:
        tables = vars(comfy.model_management), vars(comfy.ops)
        functions = [t[name] for t in tables for name in [*t] if shapes_no_result(t, name)]
        functions += vars(comfy.utils.ProgressBar).values()
        self._passed_over = {each.__code__ for each in functions if isfunction(each)}
        super().__enter__()
        return self

    def _called(self, frame: FrameType) -> None:
        if frame.f_code in self._passed_over or package_of(frame.f_globals) in _ATTENTION_LIBRARIES:
            self._aside = frame
        else:
            super()._called(frame)
