"""Convolution as an implicit GEMM, direct or with Winograd's transform along time."""

from . import launch, packing, reference, selftest, tiles, winograd
from .spec import ConvJob, Filter, FilterShape, FilterValues

__all__ = [
    "ConvJob",
    "Filter",
    "FilterShape",
    "FilterValues",
    "launch",
    "packing",
    "reference",
    "selftest",
    "tiles",
    "winograd",
]
