"""8-bit attention beside torch's flash attention, cuDNN's and comfy-kitchen's: rates and errors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from timing import kernel_seconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

#: Heads, queries and keys: Wan 14B at 480p, MiniMax H3, Flux, and Wan's attention to its text.
SHAPES = ((40, 32760, 32760), (56, 16384, 16384), (24, 4608, 4608), (40, 32760, 512))
#: Errors are taken on this many heads and queries, against all of the first shape's keys.
_CHECKED_HEADS, _CHECKED_QUERIES = 4, 1024

#: Takes and gives ``[batch, tokens, heads, 128]``.
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def _ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from comfy_halo.kernels_native.attention import INT8_ATTENTION, int8_scratch_bytes
    from comfy_halo.kernels_native.dispatch import select

    chosen = select(q.device).select(INT8_ATTENTION)
    assert chosen.kernels.is_native, chosen.reason
    out = torch.empty_like(q)
    scratch = q.new_empty(int8_scratch_bytes(*k.shape[:3]), dtype=torch.uint8)
    chosen.kernels.attend(q, k, v, out, scratch, q.shape[3] ** -0.5)
    return out


def _by_head(attention: Attention, *qkv: Tensor) -> Tensor:
    return attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def _sdpa(backend: SDPBackend, *qkv: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return _by_head(torch.nn.functional.scaled_dot_product_attention, *qkv)


def contenders() -> dict[str, Attention]:
    import comfy_kitchen

    found: dict[str, Attention] = {
        "flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
        "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    }
    if hasattr(comfy_kitchen, "int8_attention"):
        found["kitchen"] = partial(_by_head, comfy_kitchen.int8_attention)
    if torch.cuda.get_device_capability() == (9, 0):
        found["halo"] = _ours
    return found


def rates(heads: int, queries: int, keys: int) -> dict[str, Any]:
    """Of whole calls on Gaussian bf16 inputs, quantization included."""
    from halo_support.attention import seeded_qkv

    qkv = seeded_qkv("gaussian", 1, queries, keys, heads, torch.bfloat16, "cuda")
    tera_operations = 4 * heads * queries * keys * 128 / 1e12
    repeats = 5 if tera_operations > 5 else 20
    tops = {
        name: round(tera_operations / kernel_seconds(partial(attention, *qkv), repeats))
        for name, attention in contenders().items()
    }
    return {"heads": heads, "queries": queries, "keys": keys, "tops": tops}


def errors(kind: str, keys: int) -> dict[str, Any]:
    """The distance from attention in fp32, over its size."""
    from halo_support.attention import exact_attention, relative_error, seeded_qkv

    qkv = seeded_qkv(kind, 1, _CHECKED_QUERIES, keys, _CHECKED_HEADS, torch.bfloat16, "cuda")
    exact = exact_attention(*qkv)
    percent = {
        name: round(100 * relative_error(attention(*qkv), exact), 2)
        for name, attention in contenders().items()
    }
    return {"inputs": kind, "keys": keys, "error_percent": percent}


def run() -> Iterator[dict[str, Any]]:
    from halo_support.attention import KINDS

    for shape in SHAPES:
        yield rates(*shape)
    for kind in KINDS:
        yield errors(kind, SHAPES[0][2])
