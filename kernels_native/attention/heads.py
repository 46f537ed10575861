"""Multi-head attention with narrow heads. Tensors here are ``[batch, tokens, heads, width]``."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..catalog import HEAD_ATTENTION_KERNELS, token_abi
from ..op import Kernels, Op
from ..runtime import card, launch, tensor_map
from ..selftest_case import BF16, FP16, Case, Trial, dtype_name
from ..util import ceil_div


def _is_mappable(x: Tensor) -> bool:
    *outer, inner = x.stride()
    return inner == 1 and x.data_ptr() % 16 == 0 and all(n and n % 8 == 0 for n in outer)


def _map(x: Tensor, box_tokens: int) -> bytes:
    strides = tuple(2 * n for n in x.stride()[2::-1])
    box = (token_abi.HEAD_WIDTH, 1, box_tokens, 1)
    return tensor_map(x.data_ptr(), tuple(x.shape)[::-1], strides, box, (1, 1, 1, 1), 2, 128)


@dataclass(frozen=True, eq=False)
class HeadAttentionKernels(Kernels):
    """For one dtype. What they do not take is left to torch's SDPA."""

    def takes(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> bool:
        batch, _, heads, width = q.shape
        return (
            self.is_native
            and width == token_abi.HEAD_WIDTH
            and scale > 0
            and k.shape == v.shape == (batch, max(k.shape[1], 1), heads, width)
            and all(x.dtype == q.dtype and _is_mappable(x) for x in (q, k, v, out))
        )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, finite: bool
    ) -> None:
        batch, queries, heads, _ = q.shape
        params = token_abi.HEAD_ATTENTION.pack(
            query_map=_map(q, token_abi.HEAD_QUERIES),
            key_map=_map(k, token_abi.HEAD_KEYS),
            value_map=_map(v, token_abi.HEAD_KEYS),
            out=out.data_ptr(),
            batch_stride=2 * out.stride(0),
            token_stride=2 * out.stride(1),
            head_stride=2 * out.stride(2),
            batch=batch,
            heads=heads,
            queries=queries,
            keys=k.shape[1],
            log2_scale=scale * math.log2(math.e),
            limit=torch.finfo(out.dtype).max if finite else math.inf,
            for_nan=0 if finite else math.nan,
        )
        tiles = batch * heads * ceil_div(queries, token_abi.HEAD_QUERIES)
        grid = (min(tiles, card(q.device.index).multiprocessors), 1, 1)
        launch(self.variants[0], q.device, grid, params, shared_bytes=token_abi.HEAD_SHARED_BYTES)


def _case(kernels: HeadAttentionKernels, dtype: torch.dtype, tokens: int, trial: Trial) -> None:
    q, k, v = trial.random(2, tokens, 2, 3, token_abi.HEAD_WIDTH, dtype=dtype).unbind(3)
    out = trial.output(*q.shape, dtype=dtype)
    if trial.native:
        kernels.attend(q, k, v, out, 0.25, finite=tokens > 200)
    else:
        q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
        out.copy_(functional.scaled_dot_product_attention(q, k, v, scale=0.25).transpose(1, 2))


def _op(dtype: torch.dtype) -> Op[HeadAttentionKernels]:
    kernels = HeadAttentionKernels("wgmma", (HEAD_ATTENTION_KERNELS[dtype_name(dtype)],))
    # The softmax's weights are rounded to 16 bits too.
    cases = [
        Case(kernels.variants, f"{n} tokens", partial(_case, kernels, dtype, n), tolerance=0.04)
        for n in (70, 773)
    ]
    name = f"{dtype_name(dtype)} multi-head attention"
    return Op(name, (kernels,), HeadAttentionKernels("torch", ()), cases)


#: By dtype.
HEAD_ATTENTION = {dtype: _op(dtype) for dtype in (FP16, BF16)}
