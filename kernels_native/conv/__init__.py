"""Convolution as an implicit GEMM, direct or with Winograd's transform along time."""

from . import winograd
from .configs import TorchConv
from .op import CONVOLUTION
from .spec import ConvConfig, ConvJob, ConvProblem, Filter, FilterShape, FilterValues

__all__ = [
    "CONVOLUTION",
    "ConvConfig",
    "ConvJob",
    "ConvProblem",
    "Filter",
    "FilterShape",
    "FilterValues",
    "TorchConv",
    "winograd",
]
