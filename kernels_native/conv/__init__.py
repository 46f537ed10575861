"""Convolution as an implicit GEMM, direct or with Winograd's transform along time."""

from . import tiles, winograd
from .configs import TiledConv, TorchConv
from .launch import prepare
from .op import CONVOLUTION
from .packing import Layout
from .spec import ConvConfig, ConvJob, ConvProblem, Factors, Filter, FilterShape, FilterValues

__all__ = [
    "CONVOLUTION",
    "ConvConfig",
    "ConvJob",
    "ConvProblem",
    "Factors",
    "Filter",
    "FilterShape",
    "FilterValues",
    "Layout",
    "TiledConv",
    "TorchConv",
    "prepare",
    "tiles",
    "winograd",
]
