"""Multi-head attention on torch's SDPA. Tensors here are ``[batch, tokens, heads, width]``.

Which of SDPA's back ends is fastest, and which exist, depends on the card and on torch's build. So
the first call of each class is timed on all of them, and their results are checked.
"""

from __future__ import annotations

import contextlib
import math
import warnings

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..dispatch import best_seconds
from ..log import warn_once
from ..runtime import disk_cache

#: In ComfyUI's order. Each must beat those before it by the margin.
_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
#: torch's own order, for calls that are not timed.
_UNTIMED = ["flash", "memory-efficient"]
_MARGIN = 1.03
#: They fill any card, and bound the time that ranking takes on a slow one.
_TIMED_QUERIES = 4096
_CHECKED_QUERIES = 8
#: Of the values' largest size. bf16 rounds within a quarter of it.
_TOLERANCE = 0.02

#: For each class of call, the back ends that are right, fastest first.
_rankings: dict[tuple[object, ...], list[str]] = {}


def attention_bytes(batch: int, tokens: int, heads: int, width: int, dtype: torch.dtype) -> int:
    """What attention takes from torch's allocator while it runs: SDPA has no ``out``."""
    return batch * tokens * heads * (width * dtype.itemsize + 4)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return functional.scaled_dot_product_attention(*by_head, scale=scale).transpose(1, 2)


def _last_results(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Those of the last head's last queries, where ragged tiles end, in fp32 on the CPU."""
    q, k, v = (each[-1, :, -1].cpu().float() for each in (q[:, -_CHECKED_QUERIES:], k, v))
    scores = q @ k.T * (q.shape[1] ** -0.5 if scale is None else scale)
    return scores.softmax(1) @ v


def _rank(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> list[str] | None:
    """None if these values cannot tell right from wrong."""
    q = q[:, -_TIMED_QUERIES:]
    exact = _last_results(q, k, v, scale)
    allowed = _TOLERANCE * float(v[-1, :, -1].abs().max())
    if not (exact.isfinite().all() and 0 < allowed < math.inf):
        return None
    seconds = {}
    for place, (name, backend) in enumerate(_BACKENDS.items()):
        # torch warns of each back end that does not take a call.
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                got = _sdpa(q, k, v, scale)[-1, -_CHECKED_QUERIES:, -1].cpu()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                continue
            if (got - exact).abs().max() <= allowed:
                best = best_seconds(lambda: _sdpa(q, k, v, scale), q.device)
                seconds[name] = best * _MARGIN**place
            else:
                warn_once(f"torch's {name} attention is not used, because it is wrong on this card")
    return sorted(seconds, key=seconds.__getitem__)


def _ranking(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> list[str]:
    # Sizes within a factor of four are one class.
    sizes = (q.shape[:3].numel().bit_length() // 2, k.shape[1].bit_length() // 2, q.shape[3])
    question = (q.device, q.dtype, *sizes)
    if question in _rankings:
        return _rankings[question]
    cudnn = None
    with contextlib.suppress(RuntimeError):  # raised when it is not the one torch was built with
        cudnn = torch.backends.cudnn.version()
    card = torch.cuda.get_device_name(q.device)
    key = f"attention/{card}/torch {torch.__version__}/cuDNN {cudnn}/{q.dtype}/{sizes}"
    with disk_cache.lock(key):
        if (ranking := disk_cache.recall(key)) is None:
            if torch.cuda.is_current_stream_capturing() or not (ranking := _rank(q, k, v, scale)):
                return _UNTIMED if ranking is None else _rankings.setdefault(question, ranking)
            disk_cache.remember(key, ranking)
    return _rankings.setdefault(question, ranking)


def describe_sdpa(device: torch.device) -> str:
    """The back ends that have been chosen on a device so far."""
    chosen = {(ranking or ["math"])[0] for (of, *_), ranking in _rankings.items() if of == device}
    return f"torch's SDPA ({', '.join(sorted(chosen))})" if chosen else "torch's SDPA"


def fastest_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    order: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if q.is_cuda:
        backends = [*map(_BACKENDS.__getitem__, _ranking(q, k, v, scale)), SDPBackend.MATH]
        order = sdpa_kernel(backends, set_priority=True)
    with order:
        return _sdpa(q, k, v, scale)


def attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float | None, finite: bool) -> None:
    result = fastest_sdpa(q, k, v, scale)
    if finite:
        torch.nan_to_num(result, out=out)
    else:
        out.copy_(result)
