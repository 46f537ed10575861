"""The token passes, as dispatch sees them. The norm to fp8 needs a later card, so it is an op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from ..catalog import variants_in
from ..linear import Activation, Layer, Quantized
from ..op import Kernels, Op
from . import launch, reference, selftest
from .spec import GatedResidual, HeadNorm, Norm, QKNorm, Rope, RopeMatrices


@dataclass(frozen=True, eq=False)
class TokenPasses(Kernels):
    """Each function's output is its last matrix, and none is empty."""

    normalise: Callable[[Tensor, Norm, Tensor], None]
    normalise_and_quantize: Callable[[Tensor, Norm, Layer, Quantized], None]
    activate: Callable[[Tensor, Activation, Tensor], None]
    add_residual: Callable[[Tensor, Norm | None, GatedResidual, Tensor], None]
    #: Takes fp8 weights and their scale.
    cast: Callable[[Tensor, Tensor | None, Tensor], None]
    #: Works in place, on q and k as ``[tokens, heads, head_dim]``.
    norm_rope: Callable[[Tensor, Tensor, HeadNorm | None, Rope | None], None]
    #: Takes q or k as ``[tokens, heads, head_dim]``.
    qk_norm_rope: Callable[[Tensor, QKNorm | None, RopeMatrices | None, Tensor], None]
    #: What a pass takes from torch's allocator while it runs.
    transient_bytes: int


def _passes(tier: str, variants: tuple[str, ...], of: ModuleType) -> TokenPasses:
    functions = of.normalise, of.normalise_and_quantize, of.activate, of.add_residual, of.cast
    transient_bytes = 0 if variants else reference.TRANSIENT_BYTES
    return TokenPasses(tier, variants, *functions, of.norm_rope, of.qk_norm_rope, transient_bytes)


def _op(name: str, *groups: str) -> Op[TokenPasses]:
    native = _passes("mma", variants_in(*groups), launch)
    return Op(name, (native,), _passes("torch", (), reference), selftest.CASES)


TOKEN_PASSES = _op("token passes", "token_passes")
FP8_TOKEN_PASSES = _op("fp8 token passes", "token_passes", "token_passes_fp8")
