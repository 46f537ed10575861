"""LTX 2.5's diffusion decoder, which ComfyUI has from 0.33 on."""

from collections.abc import Iterator
from typing import Any

from halo_support.transformers import seeded_ltx25
from transformer_decoders import Case, measure

CASE = Case(
    "LTX 2.5, 1280x704x121",
    size=(16, 22, 40),
    small=(4, 5, 7),
    warm_frames=16,
    budget_gib=4,
    build=seeded_ltx25,
    streamed=(((16, 34, 60), 6), ((31, 34, 60), 6)),
)


def run() -> Iterator[dict[str, Any]]:
    yield measure(CASE)
