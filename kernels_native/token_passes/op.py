"""The token passes, as dispatch sees them. The norm to fp8 needs a later card, so it is an op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from ..catalog import variants_in
from ..linear import Layer, Quantized
from ..op import Kernels, Op
from . import launch, reference, selftest
from .spec import ActivationName, HeadNorm, Norm, NormedTurn, Rope


@dataclass(frozen=True, eq=False)
class TokenPasses(Kernels):
    """Each function's output is its last matrix, and none is empty."""

    normalise: Callable[[Tensor, Norm, Tensor], None]
    normalise_and_quantize: Callable[[Tensor, Norm, Layer, Quantized], None]
    activate: Callable[[Tensor, ActivationName, Tensor], None]
    #: ``out += gate * values``, given values, gate and out.
    add: Callable[[Tensor, Tensor | None, Tensor], None]
    #: In place, on q and k as ``[tokens, heads, width]``.
    norm_rope: Callable[[Tensor, Tensor, HeadNorm | None, Rope | None], None]
    #: In place, on q or k as ``[tokens, heads, width]``.
    norm_turn: Callable[[Tensor, NormedTurn], None]
    #: What a pass takes from torch's allocator while it runs.
    transient_bytes: int


def _passes(tier: str, variants: tuple[str, ...], of: ModuleType) -> TokenPasses:
    functions = of.normalise, of.normalise_and_quantize, of.activate, of.add, of.norm_rope
    transient_bytes = 0 if variants else reference.TRANSIENT_BYTES
    return TokenPasses(tier, variants, *functions, of.norm_turn, transient_bytes)


def _op(name: str, *groups: str) -> Op[TokenPasses]:
    native = _passes("mma", variants_in(*groups), launch)
    return Op(name, (native,), _passes("torch", (), reference), selftest.CASES)


TOKEN_PASSES = _op("token passes", "token_passes")
FP8_TOKEN_PASSES = _op("fp8 token passes", "token_passes", "token_passes_fp8")
