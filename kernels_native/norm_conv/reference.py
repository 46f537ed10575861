"""The two ops' own references, one after the other."""

from __future__ import annotations

from ..norm import NORM
from .spec import NormConvJob


def run(job: NormConvJob) -> None:
    NORM.reference.normalise(job.norm)
    job.conv.filter.config.convolve([job.conv])
