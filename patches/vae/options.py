"""The choices that a user makes on the patch node."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...kernels_native.util import GIB

PRECISIONS = ("full", "fp16_accumulate", "auto")
IF_TOO_LARGE = ("blend_tiles", "stop")


@dataclass(frozen=True)
class Options:
    precision: str = "auto"
    encode_precision: str = "full"
    vram_budget_gb: float = 0
    if_too_large: str = "blend_tiles"

    def __post_init__(self) -> None:
        for name, choices in (
            ("precision", PRECISIONS),
            ("encode_precision", PRECISIONS),
            ("if_too_large", IF_TOO_LARGE),
        ):
            if (value := getattr(self, name)) not in choices:
                raise ValueError(
                    f"{name} is {value!r}. On Halo Patch VAE, choose from {', '.join(choices)}."
                )
        budget = self.vram_budget_gb
        if (
            isinstance(budget, bool)
            or not isinstance(budget, int | float)
            or not 0 <= budget < math.inf
        ):
            raise ValueError(
                f"vram_budget_gb is {budget!r}. On Halo Patch VAE, give a size in GiB, or 0 to "
                "use what is free."
            )

    def precision_of(self, operation: str) -> str:
        return self.precision if operation == "decode" else self.encode_precision

    @property
    def budget_bytes(self) -> int:
        return math.ceil(self.vram_budget_gb * GIB)  # however small, it is not 0, which is no limit
