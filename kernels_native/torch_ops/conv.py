"""``conv3d`` and ``fp16_conv3d``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..conv import (
    CONVOLUTION,
    ConvConfig,
    ConvJob,
    ConvProblem,
    Filter,
    FilterShape,
    FilterValues,
    TorchConv,
)
from ..dispatch import fp16_accumulate_pays, select
from ..log import warn_once
from ..util import on_device
from .checks import (
    broadcast_with,
    check_device,
    check_dtype,
    check_out,
    check_out_dtype,
    check_tensor,
    empty_channels_last,
    frames_of,
)
from .registration import register
from .staging import staged_input, staged_output

# The last argument's name is the released one for fp16 accumulation.
_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] stride, int[] padding, "
    "bool half_accumulate"
)


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    out: Tensor | None = None,
    *,
    padding: Sequence[int] = (0, 0, 0, 0),
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``conv3d(x, weight) + bias + residual``, accumulated in fp32 and rounded once.

    ``x`` is ``[N, C, T, H, W]`` and ``weight`` is ``[K, C, kt, kh, kw]``. ``padding`` is zeros, as
    (left, right, top, bottom); time is never padded, since its halo is real frames of ``x``. The
    result is channels-last, or in ``out``, which may be any view. ``residual`` broadcasts.
    """
    check_out_dtype(out, out_dtype)
    return _call(x, weight, bias, residual, stride, padding, False, out, out_dtype or x.dtype)


def fp16_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``conv3d``, summing short runs of fp16 operands in fp16 on cards where that is faster."""
    is_fp16 = x.dtype == torch.float16
    return _call(x, weight, bias, residual, stride, (0, 0, 0, 0), is_fp16, out, x.dtype)


def _call(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: int | Sequence[int],
    padding: Sequence[int],
    half_accumulate: bool,
    out: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    steps = [stride] if isinstance(stride, int) else list(stride)
    steps = steps * 3 if len(steps) == 1 else steps
    arguments = (x, weight, bias, residual, steps, list(padding), half_accumulate)
    if out is None:
        result: Tensor = torch.ops.halo.conv3d(*arguments, out_dtype)
        return result
    torch.ops.halo.conv3d_out(*arguments, out)
    return out


def _convolved_shape(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]
) -> tuple[int, ...]:
    check_tensor("x", x, "NCTHW")
    check_tensor("weight", weight, ("K", x.shape[1], "kt", "kh", "kw"), x.device)
    if weight.dtype != x.dtype:
        raise TypeError(f"weight must be {x.dtype} like x, not {weight.dtype}")
    if len(stride) != 3 or min(stride) < 1:
        raise ValueError(f"stride must be one or three positive integers, not {stride}")
    if len(padding) != 4 or not all(0 <= side <= 64 for side in padding):
        raise ValueError(f"padding must be (left, right, top, bottom) from 0 to 64, not {padding}")
    left, right, top, bottom = padding
    padded = (x.shape[2], x.shape[3] + top + bottom, x.shape[4] + left + right)
    spans = [size - taps for size, taps in zip(padded, weight.shape[2:], strict=True)]
    if min(spans) < 0 or 0 in weight.shape or 0 in x.shape[2:]:
        raise ValueError(f"x, padded to {padded}, does not hold a weight of {list(weight.shape)}")
    sizes = [span // step + 1 for span, step in zip(spans, stride, strict=True)]
    return (x.shape[0], weight.shape[0], *sizes)


def _result_shape(convolved: tuple[int, ...], residual: Tensor | None) -> tuple[int, ...]:
    if residual is None:
        return convolved
    if residual.dim() > 5:
        raise ValueError(f"residual must have at most 5 axes, not {list(residual.shape)}")
    return broadcast_with("residual", residual, convolved)


def _allocate(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    out_dtype: torch.dtype,
    **_: object,
) -> Tensor:
    size = _result_shape(_convolved_shape(x, weight, stride, padding), residual)
    return empty_channels_last(x, size, out_dtype)


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    half_accumulate: bool,
    out: Tensor,
) -> None:
    size = _convolved_shape(x, weight, stride, padding)
    if bias is not None:
        check_tensor("bias", bias, size[1:2], x.device)
    if residual is not None:
        check_dtype("residual", residual.dtype)
        if not residual.dim():  # torch lets a scalar stay on the CPU
            residual = residual.to(x.device)
        check_device("residual", residual, x.device)
    check_out(out, _result_shape(size, residual), x.device)
    check_dtype("out", out.dtype)
    if not out.numel():
        return
    if residual is not None and out.shape != size:
        warn_once("conv3d leaves the residual to torch, because it is larger than the convolution")
        convolved = empty_channels_last(x, size, out.dtype)
        _run(x, weight, bias, None, stride, padding, half_accumulate, convolved)
        out.copy_(convolved + residual)
        return
    if residual is not None and residual.shape != size:
        residual = residual.expand(size)

    # Autocast would change the dtype that torch's convolution sums and stores in.
    with on_device(x.device), torch.autocast(x.device.type, enabled=False):
        in_fp16 = half_accumulate and fp16_accumulate_pays(x.device)
        kernel, steps = (weight.shape[2], weight.shape[3], weight.shape[4]), (stride[1], stride[2])
        shape = FilterShape(x.shape[1], size[1], kernel, x.dtype, steps, fp16_accumulate=in_fp16)
        has_fp32 = any(t is not None and t.dtype == torch.float32 for t in (residual, out))
        config = _configure(ConvProblem(shape, has_fp32), x.device, size[4])
        packed = Filter(config, x.new_empty(config.packed_bytes, dtype=torch.uint8))
        config.pack(FilterValues(weight, bias), packed.data)

        if config.is_native:
            x = staged_input("conv3d", "x", x)
            residual = None if residual is None else staged_input("conv3d", "residual", residual)
        inputs, residuals = frames_of(x), [] if residual is None else frames_of(residual)
        # The weight and bias are packed by now, so they may be overwritten.
        still_read = {"x": x, "residual": residual}
        with staged_output("conv3d", out, still_read, "residual", config.is_native) as result:
            jobs = []
            for index, frame in enumerate(frames_of(result)):
                clip, time = divmod(index, size[2])
                first = clip * x.shape[2] + time * stride[0]
                window, added = inputs[first : first + kernel[0]], residuals[index : index + 1]
                jobs.append(ConvJob(packed, window, [frame], (padding[2], padding[0]), added))
            config.convolve(jobs)


def _configure(problem: ConvProblem, device: torch.device, out_width: int) -> ConvConfig:
    shape, backend = problem.shape, select(device, problem.shape.dtype)
    selected = backend.select(CONVOLUTION, problem)
    if selected.kernels.is_native:
        return selected.kernels.configure(shape, backend.card)
    if device.type == "cuda":
        warn_once(f"conv3d runs on torch, because {selected.reason}")
    # One output column needs no stride. With one, and a single input channel, torch's
    # channels-last convolution on a CPU returns garbage.
    return TorchConv(shape if out_width > 1 else replace(shape, stride=(shape.stride[0], 1)))


register("conv3d", _ARGUMENTS, _allocate, _run, allocation="ScalarType out_dtype")
