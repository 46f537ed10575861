"""``conv3d`` and ``fp16_conv3d``."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _backend
from ._frames import ConvJob, Filter, FilterShape, FilterValues, round_up
from ._register import register
from ._select import announce, select
from ._speed import half_accumulate_pays
from ._views import (
    check_channels_last,
    check_out,
    check_tensor,
    empty_channels_last,
    frames_of,
    is_vectorised,
    on_device,
)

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
    result is channels-last, in ``out`` if that is given. ``out`` may be ``residual`` itself.
    """
    if out is not None and out_dtype not in (None, out.dtype):
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
    return _call(x, weight, bias, residual, stride, padding, False, out, out_dtype or x.dtype)


def fp16_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``conv3d`` on fp16 operands, summing short runs in fp16 on cards where that is faster."""
    if x.dtype != torch.float16:
        raise TypeError(f"x must be float16, not {x.dtype}")
    return _call(x, weight, bias, residual, stride, (0, 0, 0, 0), True, out, x.dtype)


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
    steps = [stride] * 3 if isinstance(stride, int) else list(stride)
    arguments = (x, weight, bias, residual, steps, list(padding), half_accumulate)
    if out is None:
        result: Tensor = torch.ops.halo.conv3d(*arguments, out_dtype)
        return result
    torch.ops.halo.conv3d_out(*arguments, out)
    return out


def _output_shape(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]
) -> list[int]:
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
    return [x.shape[0], weight.shape[0], *sizes]


def _allocate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    half_accumulate: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    return empty_channels_last(x, _output_shape(x, weight, stride, padding), out_dtype)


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
    size = _output_shape(x, weight, stride, padding)
    if bias is not None:
        check_tensor("bias", bias, size[1:2], x.device)
    if residual is not None:
        check_tensor("residual", residual, size, x.device)
    check_out(out, size, {"x": x, "weight": weight, "bias": bias, "residual": residual}, "residual")
    check_channels_last("out", out)
    if not out.numel():
        return

    with on_device(x.device):
        backend = _backend_for(x, weight, residual, stride, out)
        half = half_accumulate and backend == "mma" and half_accumulate_pays(x.device)
        kernel = (weight.shape[2], weight.shape[3], weight.shape[4])
        steps = (stride[1], stride[2])
        shape = FilterShape(
            backend, x.shape[1], size[1], kernel, x.dtype, steps, half_accumulate=half
        )
        packed = Filter(shape, x.new_empty(_backend.packed_bytes(shape), dtype=torch.uint8))
        _backend.pack(shape, FilterValues(weight, bias), packed.data)

        result = out
        if backend in _backend.TENSOR_CORE:
            x, result = _staged("x", x, fill=True), _staged("out", out, fill=False)
            residual = None if residual is None else _staged("residual", residual, fill=True)
        inputs, residuals = frames_of(x), [] if residual is None else frames_of(residual)
        jobs = []
        for index, frame in enumerate(frames_of(result)):
            clip, time = divmod(index, size[2])
            first = clip * x.shape[2] + time * stride[0]
            window, added = inputs[first : first + kernel[0]], residuals[index : index + 1]
            jobs.append(ConvJob(packed, window, [frame], (padding[2], padding[0]), added))
        _backend.convolve(jobs)
        if result is not out:
            out.copy_(result[:, : size[1]])


def _backend_for(
    x: Tensor, weight: Tensor, residual: Tensor | None, stride: Sequence[int], out: Tensor
) -> str:
    backend = select(x.device, x.dtype)
    name, reason = backend.name, backend.reason
    if name in _backend.TENSOR_CORE:
        if max(weight.shape[2:]) > 3 or max(stride[1:]) > 2:
            name, reason = (
                "torch",
                "the kernels take up to 3 taps an axis and a spatial stride of 2",
            )
        elif any(t is not None and t.dtype == torch.float32 for t in (residual, out)):
            name, reason = "torch", "the kernels take no fp32 residual or output"
    if name not in _backend.TENSOR_CORE and x.is_cuda:
        announce(f"conv3d runs on torch, because {reason}")
    return name


def _staged(name: str, view: Tensor, fill: bool) -> Tensor:
    """The view itself; or, where 16-byte accesses cannot reach it, a copy padded to 8 channels."""
    if is_vectorised(view):
        return view
    announce(f"conv3d copies {name}, which is not an NDHWC view in aligned runs of 8 channels")
    size = (view.shape[0], round_up(view.shape[1], 8), *view.shape[2:])
    staged = empty_channels_last(view, size, view.dtype)
    if fill:
        staged.zero_()[:, : view.shape[1]] = view
    return staged


register("conv3d", _ARGUMENTS, _allocate, _run, allocation="ScalarType out_dtype")
