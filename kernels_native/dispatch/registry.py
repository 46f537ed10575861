"""Every op. The self-test takes its cases from here."""

from ..attention import ATTENTION
from ..conv import CONVOLUTION
from ..frame_io import FRAME_IO
from ..linear import FP8_LINEAR, INT8_LINEAR
from ..norm import NORM

OPS = (
    CONVOLUTION,
    ATTENTION,
    NORM,
    FRAME_IO,
    INT8_LINEAR,
    FP8_LINEAR,
)
