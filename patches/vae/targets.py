"""Chooses the back end and numerics for a call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from ...engine import kinds
from ...engine.ir import Attention, Conv, Program, Target, can_scale_pixels, stream_scales
from ...engine.tokens import TiledProgram, TokenProgram, TokenTarget
from ...kernels_native import dispatch
from ...kernels_native.attention import ATTENTION
from ...kernels_native.conv import CONVOLUTION, ConvProblem, winograd
from ...kernels_native.dispatch import autotune, select
from ...kernels_native.op import Kernels, Op
from ..memory import is_out_of_memory

NOT_TIMED = "fp16 sums could not be timed in so little VRAM"
_UNLESS_THEY_PAY = {None: NOT_TIMED, False: "fp16 sums are no faster here", True: None}
_Answer = TypeVar("_Answer")


class Choice(NamedTuple):
    target: kinds.Target
    #: What falls short of what was asked for, each with its reason.
    shortcomings: tuple[str, ...]
    #: False while a timing that bears on it has not been taken.
    is_settled: bool

    @property
    def notes(self) -> tuple[str, ...]:
        widths = sorted({shape.out_channels for shape in self.target.left_to_cudnn})
        cudnn = f"cuDNN runs layers of width {', '.join(map(str, widths))}, because it timed faster"
        return (*self.shortcomings, f"{cudnn} on this card") if widths else self.shortcomings

    def without_cudnn(self) -> Choice:
        if not isinstance(self.target, Target):
            return self
        return self._replace(target=replace(self.target, left_to_cudnn=frozenset()))


def slower_than_stock(
    device: torch.device, dtype: torch.dtype, program: kinds.Program | None = None
) -> str | None:
    """Why stock is the better choice, if it is."""
    if device.type not in ("cuda", "cpu"):
        return f"the kernels need an NVIDIA GPU, and the device is {device.type}"
    if isinstance(program, TokenProgram):
        missing = TokenTarget.of(program, device, dtype).missing_kernels(program)
        return missing if dispatch.slower_than_stock(missing is None) else None
    backend = select(device, dtype)
    return backend.reason if dispatch.slower_than_stock(backend.is_native) else None


def is_compiling(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether ``slower_than_stock`` would have to wait for the compiler."""
    return select(device, dtype).is_compiling


def choose(
    program: kinds.Program, device: torch.device, dtype: torch.dtype, precision: str, room: int
) -> Choice:
    """Timings that are not yet known are taken if they fit in ``room`` bytes of VRAM."""
    if isinstance(program, TokenProgram):
        return _for_transformer(program, device, dtype, precision, room)
    backend = select(device, dtype)
    notes = [f"the {backend.name} back end runs, because {backend.reason}"] * bool(backend.reason)
    target, is_settled = Target(backend, dtype, dtype), True
    on_tensor_cores = backend.select(CONVOLUTION).kernels.is_native
    if on_tensor_cores:
        target = replace(target, narrow=torch.float16, winograd=4)

    if precision == "fp16_accumulate":
        pays = on_tensor_cores and _timed(autotune.fp16_accumulate_pays, device, room=room)
        target, is_settled = replace(target, fp16_accumulate=bool(pays)), pays is not None
        if not pays:
            why = "is no faster here" if is_settled else "could not be timed in so little VRAM"
            notes.append(f"full precision is used, because fp16 accumulation {why}")

    if on_tensor_cores:
        convs = [s for index in program.live if isinstance(s := program.stages[index], Conv)]
        # The rest are thin or small, and not worth the seconds that timing them would take.
        shapes = {
            target.filter_shape(program, c)
            for c in convs
            if c.prologue.norm and c.window.kernel[2] == 3
        }
        # A second transform costs an fp16 model up to 2 dB, and a bf16 one next to nothing.
        along_rows = dtype == torch.bfloat16
        timed = _timed(autotune.with_timed_tiles, backend, shapes, device, along_rows, room=room)
        target, is_settled = replace(target, backend=timed or backend), is_settled and bool(timed)
        # The points make no difference in time, so an encoder and a decoder share their timings.
        timed_as = {s: replace(s, winograd_points=winograd.BALANCED) for s in shapes}
        verdicts = {
            s: _timed(autotune.cudnn_is_faster, timed_as[s], device, room=room) for s in shapes
        }
        target = replace(target, left_to_cudnn=frozenset(filter(verdicts.get, shapes)))
        is_settled &= None not in verdicts.values()
        target = _scaled(program, convs, target)
    return Choice(target, (*notes, *_losses(program, target)), is_settled)


def _scaled(program: Program, convs: list[Conv], target: Target) -> Target:
    """Only our own convolutions apply a factor before they round."""
    if can_scale_pixels(program) and target.convolution(program, convs[0]).is_native:
        target = replace(target, scales_pixels=True)
    if target.dtype == torch.bfloat16 and stream_scales(program) and not target.left_to_cudnn:
        scaled = replace(target, scales_stream=True)
        if all(scaled.convolution(program, conv).is_native for conv in convs):
            return scaled
    return target


def why_no_fp16_sums(problem: kinds.Problem, device: torch.device, room: int) -> str | None:
    """None if the card gains from them."""
    program, target = problem.program, problem.target
    if isinstance(target, TokenTarget):
        assert isinstance(program, TokenProgram)
        if program.quantized:
            return "a quantized model's own error leaves a trial of fp16 sums no margin"
        return _why_no_fp16_attention(program, target, room)
    pays = target.backend.select(CONVOLUTION).kernels.is_native and _timed(
        autotune.fp16_accumulate_pays, device, room=room
    )
    return _UNLESS_THEY_PAY[pays]


def _why_no_fp16_attention(program: TokenProgram, target: TokenTarget, room: int) -> str | None:
    if not isinstance(program, TiledProgram):
        return "attention in windows has no fp16 sums"
    return _UNLESS_THEY_PAY[_timed(target.fp16_accumulate_pays, program, room=room)]


def _for_transformer(
    program: TokenProgram, device: torch.device, dtype: torch.dtype, precision: str, room: int
) -> Choice:
    target, why = TokenTarget.of(program, device, dtype), None
    backend = target.backend
    notes = [f"the {backend.name} back end runs, because {backend.reason}"] * bool(backend.reason)
    if precision == "fp16_accumulate":
        why = _why_no_fp16_attention(program, target, room)
        target = target.with_fp16_accumulate(not why)
        notes += [f"full precision is used, because {why}"] * bool(why)
    return Choice(target, tuple(notes), is_settled=why != NOT_TIMED)


def _losses(program: Program, target: Target) -> list[str]:
    """The layers that a failed kernel has cost, beyond what the back end's own reason tells."""
    backend, notes = target.backend, []
    for stage in (program.stages[index] for index in program.live):
        op: Op[Kernels]
        problem: Hashable
        if isinstance(stage, Conv):
            op, problem = CONVOLUTION, ConvProblem(target.filter_shape(program, stage))
        elif isinstance(stage, Attention):
            op, problem = ATTENTION, stage.channels
        else:
            continue
        found = backend.select(op, problem)
        is_told = op is CONVOLUTION and found.kernels is backend.select(op).kernels
        if found.failure and not is_told:
            where = found.kernels.tier
            notes.append(f"some {op.name} layers run on {where}, because {found.failure}")
    return list(dict.fromkeys(notes))


def _timed(verdict: Callable[..., _Answer | None], *arguments: object, room: int) -> _Answer | None:
    """None if there was no room for the timing. A later call may have more."""
    try:
        return verdict(*arguments, room=room)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return None


def in_fp32(program: kinds.Program, device: torch.device) -> kinds.Target:
    """The ops' torch references, with no rounding to 16 bits."""
    if isinstance(program, TokenProgram):
        return TokenTarget.of(program, device, torch.float32)
    return Target(dispatch.Backend("torch"), torch.float32, torch.float32)


def safest(target: kinds.Target) -> kinds.Target:
    """The same back end with stock's own ranges: no narrowed operands, and no transforms."""
    if isinstance(target, TokenTarget):
        return target.with_fp16_accumulate(False)
    return Target(target.backend, target.dtype, target.dtype)
