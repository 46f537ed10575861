"""Group and RMS norms, their statistics, and modulation."""

from .op import NORM, NormKernels, NormProblem
from .spec import Border, NormJob, NormShape

__all__ = ["NORM", "Border", "NormJob", "NormKernels", "NormProblem", "NormShape"]
