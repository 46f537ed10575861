"""Rewrites that leave a program's result the same in real numbers, and make it cheaper."""

from __future__ import annotations

from dataclasses import replace

from .program import Program
from .stages import Conv, Epilogue, Input, Prologue, Skip, Upsample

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
    resamples = (conv.window.stride, conv.shuffle.time_factor, conv.scale) != ((1, 1), 1, 1)
    return not resamples and conv.time.first_frame == "convolve"


def _is_3x3(conv: Conv) -> bool:
    return _is_plain(conv) and conv.window.kernel[1:] == (3, 3) and conv.window.padding == _SAME


def _fold_upsamples(program: Program) -> Program:
    """An upsample and the 3x3 convolution after it are a sub-pixel convolution: four 2x2 ones at
    the low resolution, one for each output phase. ``subpixel.py`` derives their filters."""
    for index, conv in _convs(program):
        source = program.stages[conv.source]
        if isinstance(source, Upsample):
            if not _is_3x3(conv) or conv.prologue.norm:
                raise ValueError(f"{conv.layers[0]} follows an upsample, and is not a plain 3x3")
            folded = replace(conv, source=source.source, prologue=Prologue(upsample=source))
            program = _with(program, index, folded)
    return program


def _absorb_skips(program: Program) -> Program:
    """A 1x1 convolution that only makes a residual is extra depth for the one that adds it."""
    for index, conv in _convs(program):
        added = None if conv.epilogue.residual is None else program.stages[conv.epilogue.residual]
        if (
            isinstance(added, Conv)
            and _is_plain(conv)
            and _is_plain(added)
            and (added.window.kernel, added.prologue.norm) == ((1, 1, 1), None)
            and len(added.layers) == 1
            and added.epilogue == Epilogue()
            and not conv.epilogue.skip
        ):
            skip = Skip(added.source, added.layers[0])
            program = _with(program, index, replace(conv, epilogue=Epilogue(skip=skip)))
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
        or conv.prologue.norm
        or conv.epilogue.skip
        or conv.window.border != "zero"
        or not _is_3x3(conv)
    ):
        return program
    window = conv.window._replace(kernel=(conv.window.kernel[0], 1, 1), padding=((0, 0), (0, 0)))
    unfolded = replace(conv, window=window, arrangement="unfolded")
    return _with(_with(program, 0, replace(program.input, taps=3)), index, unfolded)


def _split_thin_output(program: Program) -> Program:
    """With its time and column taps as output channels, a last convolution reads each frame once,
    and its temporal halo shrinks to those few channels."""
    conv = program.stages[program.output.source]
    if not isinstance(conv, Conv) or not _is_3x3(conv) or conv.epilogue != Epilogue():
        return program
    channels = conv.window.kernel[0] * conv.channels
    # The Output knows no border but zeros, and no frame but earlier ones.
    columns = 3 if 3 * channels <= _THIN_LIMIT and conv.window.border == "zero" else 1
    thin = conv.channels < _THIN_LIMIT // 4 and channels * columns > conv.channels
    if not thin or conv.time.ahead or conv.time.restart or conv.arrangement != "plain":
        return program
    window = conv.window._replace(kernel=(1, 3, 3))
    if columns == 3:
        window = window._replace(kernel=(1, 3, 1), padding=((1, 1), (0, 0)))
    taps = replace(conv, channels=channels * columns, window=window, arrangement="taps")
    output = replace(
        program.output,
        time_taps=conv.window.kernel[0],
        column_taps=columns,
        history=conv.time.history,
        bias_layer=conv.layers[0],
    )
    return replace(_with(program, program.output.source, taps), output=output)
