"""The windowed ops, as dispatch sees them."""

from __future__ import annotations

from ..catalog import variants_in
from ..op import Kernels, Op
from . import selftest

#: The tier that a back end selects for it is the name to give ``attend`` and ``feed_forward``.
WINDOW = Op(
    "windowed ops", (Kernels("mma", variants_in("window")),), Kernels("torch", ()), selftest.CASES
)
