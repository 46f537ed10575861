"""What a plan is made for: a back end and its numerics, and the filter that each layer gets."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ...kernels_native.conv import (
    CONVOLUTION,
    ConvConfig,
    Factors,
    FilterShape,
    TorchConv,
    winograd,
)
from ...kernels_native.dispatch import Backend
from ...kernels_native.norm_conv import NormConvProblem
from ...kernels_native.util import round_up
from .program import Program, depth
from .stages import Conv, Input, Modulate, Norm
from .stream_scales import PIXEL_SCALE, stream_scales


@dataclass(frozen=True)
class Target:
    backend: Backend
    #: The VAE's own, which the residual stream keeps unless it is scaled: it is unbounded.
    dtype: torch.dtype
    #: Of bounded values: the input, normalised activations and the output.
    narrow: torch.dtype
    #: Output frames a Winograd job: 4, 2, or 1 for none.
    winograd: int = 1
    fp16_accumulate: bool = False
    #: Classes of layer on which cuDNN is faster.
    left_to_cudnn: frozenset[FilterShape] = frozenset()
    #: Whether the stream is narrow too, at the program's ``stream_scales``. cuDNN's layers cannot
    #: write such a stream.
    scales_stream: bool = False
    #: Whether the input is stored times ``PIXEL_SCALE``, which cuDNN's layers cannot read either.
    scales_pixels: bool = False

    def stage_dtype(self, program: Program, index: int) -> torch.dtype:
        is_bounded = isinstance(program.stages[index], Modulate) or index in (
            0,
            program.output.source,
        )
        return self.narrow if is_bounded or self.scales_stream else self.dtype

    def stage_scale(self, program: Program, index: int) -> float:
        if index == 0:
            return PIXEL_SCALE if self.scales_pixels else 1.0
        scales = stream_scales(program) if self.scales_stream else None
        return scales[index] if scales else 1.0

    def norm_of(self, program: Program, index: int, norm: Norm) -> Norm:
        """The norm that gives of a stage's stored values what ``norm`` gives of its true ones."""
        eps = norm.shape.eps * self.stage_scale(program, index) ** 2
        return replace(norm, shape=replace(norm.shape, eps=eps))

    def filter_shape(self, program: Program, conv: Conv) -> FilterShape:
        """The filter of a layer's steady state; a clip's first frames have fewer time taps."""
        in_channels = stored_channels(program, conv.source)
        kernel, stride = conv.window.kernel, conv.window.stride
        (norm, upsample), skip = conv.prologue, conv.epilogue.skip
        is_winograd = (
            norm is not None
            and norm.shape.in_quads(in_channels)
            and (kernel, stride) == ((3, 3, 3), (1, 1))
            and conv.shuffle.time_factor == conv.shuffle.side == 1
        )
        return FilterShape(
            in_channels,
            round_up(conv.channels, 8),
            (kernel[0], 2, 2) if upsample else kernel,
            self.narrow if norm else self.stage_dtype(program, conv.source),
            (stride[1], stride[1]),
            self.winograd if is_winograd else 1,
            stored_channels(program, skip.source) if skip else 0,
            self.stage_dtype(program, skip.source) if skip else self.dtype,
            # The last layer is cheap, and its error goes straight into the picture.
            self.fp16_accumulate and norm is not None and conv.arrangement == "plain",
            _points(program, conv),
            self._factors(program, conv) if self.scales_stream or self.scales_pixels else Factors(),
        )

    def _factors(self, program: Program, conv: Conv) -> Factors:
        out, skip = self.stage_scale(program, program.index_of(conv)), conv.epilogue.skip
        source = 1.0 if conv.prologue.norm else self.stage_scale(program, conv.source)
        return Factors(
            out / source, out, out / self.stage_scale(program, skip.source) if skip else 1.0
        )

    def convolution(self, program: Program, conv: Conv) -> ConvConfig:
        """How that filter runs."""
        shape = self.filter_shape(program, conv)
        if shape not in self.left_to_cudnn:
            config = self.backend.convolution(shape)
            if config.is_native or not self.backend.select(CONVOLUTION).kernels.is_native:
                return config
        # One layer on cuDNN among ours. Its output has its operands' dtype, so that must be the
        # residual stream's.
        dtype = self.dtype if conv.prologue.norm else shape.dtype
        return TorchConv(replace(shape, dtype=dtype, winograd_m=1, fp16_accumulate=False))

    def norm_conv_problem(self, program: Program, conv: Conv) -> NormConvProblem | None:
        """For a layer whose norm is no more than an input transform that it could make itself."""
        config, norm = self.convolution(program, conv), conv.prologue.norm
        if not (norm and config.shape.winograd_m > 1 and conv.window.border == "zero"):
            return None
        return NormConvProblem(norm.shape, self.stage_dtype(program, conv.source), config)


def _points(program: Program, conv: Conv) -> winograd.Points:
    """A trained encoder with GroupNorm picks a few pixels to carry very large values. On a flat
    picture many tie for that, and stripes of one rounding error would decide it."""
    is_grouped = conv.prologue.norm is not None and conv.prologue.norm.shape.kind == "group"
    return winograd.FLAT if is_grouped and program.is_encoder else winograd.BALANCED


def stored_channels(program: Program, index: int) -> int:
    """A stage's channels, padded to whole 16-byte vectors."""
    stage = program.stages[index]
    return round_up(depth(stage) * (stage.taps**2 if isinstance(stage, Input) else 1), 8)
