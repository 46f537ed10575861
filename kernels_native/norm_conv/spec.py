"""What a norm and its convolution are given."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..catalog import norm_conv as abi
from ..conv import ConvJob
from ..norm import NormJob
from ..util import ceil_div

GROUP_BYTES = abi.GROUP_UNITS * abi.UNIT_BYTES
MAX_FRAME_BYTES = 1 << 31


class NormConvJob(NamedTuple):
    #: For F(4,3) along time, between dense frames.
    norm: NormJob
    #: Its inputs are the norm's outputs.
    conv: ConvJob
    #: Scratch: ``progress_words`` of int32.
    progress: Tensor


def progress_words(frame_bytes: int) -> int:
    return 1 + ceil_div(frame_bytes, GROUP_BYTES)
