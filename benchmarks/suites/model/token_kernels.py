"""Each token pass against a copy of as many bytes, and each form of GEMM against the plain one."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from timing import backend, kernel_seconds

DTYPE, FP8 = torch.bfloat16, torch.float8_e4m3fn
PASS_SIZES = ((4096, 3072), (32768, 3072), (32768, 5120), (8192, 14336))
#: Each is tokens, input channels and output channels.
GEMM_SIZES = (
    (256, 12288, 3072),
    (4096, 3072, 3072),
    (4096, 3072, 12288),
    (4096, 12288, 3072),
    (16384, 5120, 5120),
)
HEAD_DIM, RANK, GRAPH_RUNS = 128, 128, 4
#: Lets the card recover from its power limit, which would count against whatever is timed later.
REST_SECONDS = 0.06

_Work = Callable[[], object]


def _random(*size: int, dtype: torch.dtype = DTYPE) -> torch.Tensor:
    return torch.randn(size, device="cuda").to(dtype)


def _seconds(work: _Work) -> float:
    """Times the work in a CUDA graph, since Python takes longer than the shortest kernels."""
    work()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for _ in range(GRAPH_RUNS):
            work()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    time.sleep(REST_SECONDS)
    return kernel_seconds(graph.replay, 5) / GRAPH_RUNS


def _passes(rows: int, channels: int) -> dict[str, tuple[float, _Work]]:
    """Returns each pass, with the bytes that it moves for a value."""
    from comfy_halo.kernels_native import tokens

    x, other, out = (_random(rows, channels) for _ in range(3))
    ops, heads = tokens.select_tokens(x.device, DTYPE, (torch.int8, FP8)), channels // HEAD_DIM
    scratch, vector, codes = x.new_empty(x.nbytes + (1 << 20)).byte(), x[0].clone(), x.to(FP8)
    norm = tokens.Norm("layer", 1e-6, scale=vector, shift=vector)
    silu, by_head = tokens.Gate(other, "silu"), tokens.Gate(_random(rows, heads), "sigmoid", 2)

    def fill(dtype: torch.dtype, group: int = 0, **options: Any) -> _Work:
        layer = tokens.Layer(x[:1].to(dtype), x.new_ones(1, dtype=torch.float32), None, group)
        return partial(ops.operand, x, layer, scratch, **options)

    def rope(across: bool, tables: int, dtype: torch.dtype, pairing: Any) -> tuple[float, _Work]:
        matrices = _random(rows, tables, HEAD_DIM // 2, 2, 2, dtype=dtype)
        gain = vector if across else vector[:HEAD_DIM]
        form = (
            tokens.QKNorm("rms", 1e-6, gain, None, across),
            tokens.RopeMatrices(matrices, pairing),
        )
        views = (each.view(rows, heads, HEAD_DIM) for each in (x, out))
        return 4 + matrices.nbytes / x.numel(), partial(ops.qk_norm_rope, *views, *form)

    add = partial(ops.add_residual, x, other, out)
    return {
        "norm": (4, partial(ops.norm, x, norm, out)),
        "norm to int8": (3, fill(torch.int8, 256, norm=norm)),
        "norm to fp8": (3, fill(FP8, norm=norm)),
        "norm to fp16 codes": (4, fill(torch.float16, norm=norm)),
        "GELU": (4, partial(ops.activate, x, out, activation="gelu")),
        "GELU to int8": (3, fill(torch.int8, 256, activation="gelu")),
        "GELU to fp8": (3, fill(FP8, activation="gelu_tanh")),
        "to int8": (3, fill(torch.int8, 256)),
        "to fp8": (3, fill(FP8)),
        "to fp16 codes": (4, fill(torch.float16)),
        "gate": (6, partial(ops.activate, x, out, gate=silu)),
        "gate to int8": (5, fill(torch.int8, 256, gate=silu)),
        "gate to fp8": (5, fill(FP8, gate=silu)),
        "gate by head": (4, partial(ops.activate, x, out, gate=by_head)),
        "gate by head to int8": (3, fill(torch.int8, 256, gate=by_head)),
        "gate by head to fp8": (3, fill(FP8, gate=by_head)),
        "residual": (6, partial(add, gate=vector)),
        "residual, gate by token": (8, partial(add, gate=_random(rows, channels))),
        "residual after a norm": (6, partial(add, gate=vector, norm=tokens.Norm("rms", 1, vector))),
        "RoPE, adjacent": rope(False, 1, torch.float32, "adjacent"),
        "RoPE, split": rope(False, 1, torch.float32, "split"),
        "RoPE, norm across heads": rope(True, 1, torch.float32, "adjacent"),
        "RoPE, matrices by head": rope(True, heads, DTYPE, "split"),
        "cast": (3, partial(ops.cast, codes, out)),
        "torch's cast": (3, partial(out.copy_, codes)),
    }


def _pass_row(rows: int, channels: int) -> dict[str, Any]:
    def copy_seconds(size: float) -> float:
        to, source = torch.empty(
            2, int(size * rows) * channels // 2, dtype=torch.uint8, device="cuda"
        )
        return _seconds(partial(torch.neg, source.view(DTYPE), out=to.view(DTYPE)))

    shares = {
        name: round(copy_seconds(size) / _seconds(work), 2)
        for name, (size, work) in _passes(rows, channels).items()
    }
    rate = round(4 * rows * channels / copy_seconds(4) / 1e12, 2)
    return {"size": [rows, channels], "copy_terabytes": rate, "share_of_copy": shares}


def _gemm_row(weights: str, rows: int, depth: int, columns: int) -> dict[str, Any]:
    from comfy_halo.kernels_native import tokens

    x, out, residual = _random(rows, depth), _random(rows, columns), _random(rows, columns)
    ops = tokens.select_tokens(x.device, DTYPE)
    dense = tokens.Dense(_random(columns, depth) * depth**-0.5, _random(columns))
    one = x.new_ones((), dtype=torch.float32)
    layer = {
        "bf16": lambda: dense,
        "int8": lambda: ops.to_int8(dense),
        "fp8": lambda: tokens.Layer(_random(columns, depth, dtype=FP8), one, dense.bias),
        "fp16 sums": lambda: ops.to_fp16_sums(dense),
    }[weights]()
    updated = tokens.with_low_rank(layer, _random(RANK, depth), _random(columns, RANK))
    operand = ops.operand(x, layer, x.new_empty(2 * x.nbytes, dtype=torch.uint8))
    scratch = x.new_empty(2 * out.nbytes, dtype=torch.uint8)
    added = {"residual": residual, "gate": _random(columns)}
    plain = _seconds(partial(ops.multiply, operand, layer, out, scratch))
    forms = {
        "residual": partial(ops.multiply, operand, layer, out, scratch, **added),
        "GELU": partial(ops.multiply, operand, layer, out, scratch, activation="gelu_tanh"),
        "side path": partial(ops.multiply, operand, updated, out, scratch),
        "side path and residual": partial(ops.multiply, operand, updated, out, scratch, **added),
    }
    return {
        "backend": ops.name,
        "weights": weights,
        "size": [rows, depth, columns],
        "teraops": round(2 * rows * depth * columns / plain / 1e12),
        "time_over_plain": {name: round(_seconds(work) / plain, 2) for name, work in forms.items()},
    }


def run() -> Iterator[dict[str, Any]]:
    yield from (_pass_row(*size) for size in PASS_SIZES)
    for name in ("wgmma", "mma") if torch.cuda.get_device_capability() == (9, 0) else ("mma",):
        for weights in ("bf16", "int8", "fp8", *["fp16 sums"] * (name == "mma")):
            with backend(name):
                rows = [_gemm_row(weights, *size) for size in GEMM_SIZES]
            yield from rows
