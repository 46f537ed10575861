"""An RMS norm and the Winograd convolution that reads it, at the same time."""

from .op import NORM_CONV, NormConvKernels, NormConvProblem
from .spec import MAX_FRAME_BYTES, NormConvJob, progress_words

__all__ = [
    "MAX_FRAME_BYTES",
    "NORM_CONV",
    "NormConvJob",
    "NormConvKernels",
    "NormConvProblem",
    "progress_words",
]
