"""Calls so small that the host's time counts: planning, packing weights and launching."""

from collections.abc import Iterator
from typing import Any

import calls

SIZES = ((512, 512, 1), (832, 480, 17))


def run() -> Iterator[dict[str, Any]]:
    families = ("wan21", "seedvr2")
    return calls.run(tuple(calls.Case(family, *size) for family in families for size in SIZES))
