"""MiniMax H3's decoder at its full depth. ComfyUI loads the int8 file from 0.33 on."""

from collections.abc import Iterator
from typing import Any

from halo_support.transformers import seeded_h3
from transformer_decoders import Case, measure

_COMMON = (37, 48, 84), (7, 16, 20), 7, 1.5, seeded_h3
CASES = (
    Case("MiniMax H3 fp16, 1344x768x124", *_COMMON),
    Case(
        "MiniMax H3 int8, 1344x768x124",
        *_COMMON,
        options={"int8": True},
        streamed=(((12, 48, 84), 1.5), ((72, 48, 84), 1.5)),
    ),
)


def run() -> Iterator[dict[str, Any]]:
    return (measure(case) for case in CASES)
