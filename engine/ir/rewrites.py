"""Rewrites that leave a program's result the same in real numbers, and make it cheaper."""

from __future__ import annotations

from dataclasses import replace

from .program import Program
from .stages import Conv, Input, Skip, Upsample

# The most channels that a thin input or output may grow to.
_THIN_LIMIT = 64
_SAME = ((1, 1), (1, 1))


def rewrite(program: Program) -> Program:
    return _split_thin_output(_unfold_thin_input(_absorb_skips(_fold_upsamples(program))))


def _with(program: Program, index: int, stage: Conv | Input) -> Program:
    return replace(program, stages=(*program.stages[:index], stage, *program.stages[index + 1 :]))


def _convs(program: Program) -> list[tuple[int, Conv]]:
    return [(index, s) for index in program.live if isinstance(s := program.stages[index], Conv)]


def _is_plain(conv: Conv) -> bool:
    """No resampling, and no rule for the first frame."""
    resamples = (conv.stride, conv.split, conv.scale) != ((1, 1), 1, 1)
    return not resamples and conv.first_frame == "convolve"


def _is_3x3(conv: Conv) -> bool:
    return _is_plain(conv) and conv.kernel[1:] == (3, 3) and conv.padding == _SAME


def _fold_upsamples(program: Program) -> Program:
    """An upsample and the 3x3 convolution after it are a sub-pixel convolution: four 2x2 ones at
    the low resolution, one for each output phase. ``subpixel.py`` derives their filters."""
    for index, conv in _convs(program):
        source = program.stages[conv.source]
        if isinstance(source, Upsample):
            if not _is_3x3(conv) or conv.norm:
                raise ValueError(f"{conv.layers[0]} follows an upsample, and is not a plain 3x3")
            program = _with(program, index, replace(conv, source=source.source, upsample=source))
    return program


def _absorb_skips(program: Program) -> Program:
    """A 1x1 convolution that only makes a residual is extra depth for the one that adds it."""
    for index, conv in _convs(program):
        added = None if conv.residual is None else program.stages[conv.residual]
        if (
            isinstance(added, Conv)
            and _is_plain(conv)
            and _is_plain(added)
            and (added.kernel, added.norm, added.residual) == ((1, 1, 1), None, None)
            and len(added.layers) == 1
            and not (conv.skip or added.skip)
        ):
            skip = Skip(added.source, added.layers[0])
            program = _with(program, index, replace(conv, residual=None, skip=skip))
    return program


def _unfold_thin_input(program: Program) -> Program:
    """im2col in space: three channels would leave most of a 32-channel chunk empty; 27 fill it."""
    readers = [index for index in program.live if 0 in program.stages[index].sources()]
    index, conv = readers[0], program.stages[readers[0]]
    if (
        len(readers) > 1
        or 9 * program.input.channels > _THIN_LIMIT
        or program.input.patch > 1
        or not isinstance(conv, Conv)
        or conv.norm
        or conv.skip
        or conv.border != "zero"
        or not _is_3x3(conv)
    ):
        return program
    kernel, padding = (conv.kernel[0], 1, 1), ((0, 0), (0, 0))
    unfolded = replace(conv, kernel=kernel, padding=padding, arrangement="unfolded")
    return _with(_with(program, 0, replace(program.input, taps=3)), index, unfolded)


def _split_thin_output(program: Program) -> Program:
    """With its time and column taps as output channels, a last convolution reads each frame once,
    and its temporal halo shrinks to those few channels."""
    conv = program.stages[program.output.source]
    if not isinstance(conv, Conv) or not _is_3x3(conv) or conv.residual is not None or conv.skip:
        return program
    channels = conv.kernel[0] * conv.channels
    # The Output knows no border but zeros, and no frame but earlier ones.
    columns = 3 if 3 * channels <= _THIN_LIMIT and conv.border == "zero" else 1
    thin = conv.channels < _THIN_LIMIT // 4 and channels * columns > conv.channels
    if not thin or conv.ahead or conv.restart or conv.arrangement != "plain":
        return program
    taps = replace(conv, channels=channels * columns, kernel=(1, 3, 3), arrangement="taps")
    if columns == 3:
        taps = replace(taps, kernel=(1, 3, 1), padding=((1, 1), (0, 0)))
    output = replace(
        program.output,
        time_taps=conv.kernel[0],
        column_taps=columns,
        history=conv.history,
        bias_layer=conv.layers[0],
    )
    return replace(_with(program, program.output.source, taps), output=output)
