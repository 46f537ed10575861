"""The factors at which a network with GroupNorm stores its values, to keep more of them in fp16.

fp16 has three more bits than bf16. The residual stream is unbounded, and SDXL's reaches 400,000,
where fp16 ends at 65,504. But GroupNorm divides any constant factor out again, so the stream can be
stored at a fraction of its size.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from .program import Program
from .stages import Attention, Conv, Modulate, Pool

#: The stream may then reach 67 million, and values down to 0.01 keep more bits than in bf16.
STREAM_SCALE = 2.0**-10
#: From -1..1, this takes 8-bit pixels to integers, which fp16 holds exactly. Otherwise a dark
#: picture's detail is only 16 rounding steps deep, and GroupNorm brings it to full contrast.
PIXEL_SCALE = 255.0


@lru_cache(maxsize=64)
def stream_scales(program: Program) -> Sequence[float] | None:
    """What each stage's values are stored times, or None if the program cannot be scaled."""
    # What a Modulate has made needs no norm, only SiLU.
    stream_norms = [n for _, i, n in program.norms if not isinstance(program.stages[i], Modulate)]
    if {norm.shape.kind for norm in stream_norms} != {"group"}:
        return None
    live = [program.stages[index] for index in program.live]
    # These are read as they are. Each is one layer away from a norm or from the input.
    exact = {program.output.source}
    exact |= {stage.source for stage in live if isinstance(stage, Attention)}
    exact |= {stage.by for stage in live if isinstance(stage, Modulate)}

    scales = [1.0] * len(program.stages)
    for index, stage in zip(program.live, live, strict=True):
        added = None
        if isinstance(stage, Conv):
            scales[index], added = 1.0 if index in exact else STREAM_SCALE, stage.epilogue.residual
        elif isinstance(stage, Pool):
            scales[index], added = scales[stage.source], stage.residual
        if added is not None and scales[added] != scales[index]:
            return None
    return None if any(scales[index] != 1 for index in exact) else tuple(scales)


@lru_cache(maxsize=64)
def can_scale_pixels(program: Program) -> bool:
    """Whether it is an encoder with GroupNorm, whose input only one plain convolution reads."""
    readers = [s for index in program.live if 0 in (s := program.stages[index]).sources()]
    is_plain = [
        isinstance(s, Conv) and s.sources() == (0,) and not s.source_norm() for s in readers
    ]
    is_grouped = any(norm.shape.kind == "group" for _, _, norm in program.norms)
    return program.is_encoder and is_grouped and is_plain == [True]
