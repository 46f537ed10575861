"""Launches csrc/dequantize/weights.cuh."""

from __future__ import annotations

import torch
from torch import Tensor

from ..catalog import dequantize as abi
from ..runtime import DTYPE_CODES, address, launch
from ..util import ceil_div
from .spec import PackedWeight


def dequantize(weight: PackedWeight, out: Tensor) -> None:
    (rows, columns), scales = out.shape, weight.scales
    scale_columns, scale_bytes = (1, 0) if scales is None else (scales.shape[1], scales.itemsize)
    params = abi.PARAMS.pack(
        data=weight.data.data_ptr(),
        scales=address(scales),
        tensor_scale=address(weight.tensor_scale),
        codebook=address(weight.codebook),
        out=out.data_ptr(),
        data_stride=weight.data.stride(0),
        scales_stride=scale_columns * scale_bytes,
        out_stride=out.stride(0) * out.itemsize,
        rows=rows,
        columns=columns,
        format=abi.CODES[weight.format],
        dtype=0 if weight.is_int8 else DTYPE_CODES[out.dtype],
        group=columns // scale_columns,
        has_float_scales=scale_bytes == torch.float32.itemsize,
    )
    threads = ceil_div(rows, abi.ROWS) * columns // 8
    launch(abi.NAME, out.device, (ceil_div(threads, abi.THREADS), 1, 1), params)
