"""Quantized linear layers and a feed-forward block, beside stock ComfyUI."""

import statistics
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch
from timing import GIB, backend, kernel_seconds

SHAPES = (
    (32760, 5120, 5120),
    (32760, 13824, 5120),
    (32760, 5120, 13824),
    (4608, 12288, 3072),
    (4608, 3072, 3072),
)
TOKENS = (32760, 75600)
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
#: How long each measurement keeps the card busy before it starts, and then lasts.
_LOAD_SECONDS = 0.1


def seconds(work: Callable[[], object]) -> float:
    estimate = kernel_seconds(work, 1)
    return kernel_seconds(work, min(max(round(_LOAD_SECONDS / estimate), 2), 1000))


def _peak_gib(work: Callable[[], torch.Tensor]) -> float:
    """Beyond the input and the output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = work()
    return round((torch.cuda.max_memory_allocated() - before - result.nbytes) / GIB, 3)


def _layer(m: int, n: int, k: int) -> dict[str, Any]:
    """TOP/s, with the quantization of activations and the bias included."""
    import comfy_kitchen as kitchen
    from halo_support.diffusion import patcher_of, sampling, seeded_block

    from comfy_halo.kernels_native import fp8_linear, int8_linear
    from comfy_halo.patches import patch_model

    x, weight, bias = (torch.randn(s, device="cuda", dtype=BF16) for s in ((m, k), (n, k), (n,)))
    codes, scale = kitchen.quantize_int8_rowwise(weight)
    one, weight_fp8 = torch.ones((), device="cuda"), (weight * 64).to(FP8)

    def stock_fp8() -> torch.Tensor:
        rounded = kitchen.quantize_per_tensor_fp8(x, one, FP8)
        return torch._scaled_mm(rounded, weight_fp8.T, one, one, bias, None, BF16)

    def rate(work: Callable[..., object], *arguments: object) -> int:
        return round(2 * m * n * k / seconds(partial(work, *arguments)) / 1e12)

    row: dict[str, Any] = {"shape": [m, n, k]}
    row["bf16"] = rate(torch.nn.functional.linear, x, weight, bias)
    # On Hopper, comfy-kitchen has a faster kernel for a weight with one scale.
    for name, scales in (("int8", scale), ("convrot", scale), ("int8_one_scale", one)):
        arguments = (x, codes, scales, bias, BF16, name == "convrot")
        row[name] = {"stock": rate(kitchen.int8_linear, *arguments)}
        for ours in _backends():
            with backend(ours):
                row[name][ours] = rate(int8_linear, *arguments)

    def build(operations: Any) -> torch.nn.Module:
        return torch.nn.Sequential(operations.Linear(k, n, device="cuda", dtype=BF16))

    # Every fp8 form has the same product, so they take turns, to share the card's heat.
    layer, turns = seeded_block(build, "fp8", BF16, "cuda"), []
    for _ in range(3):
        turn = [rate(stock_fp8), rate(fp8_linear, x, weight_fp8, one, bias), rate(layer, x)]
        with sampling(patch_model(patcher_of(layer))) as call:
            turns.append([*turn, call(lambda options: rate(layer, x))])
    rates = [statistics.median(each) for each in zip(*turns, strict=True)]
    row["fp8"] = {"stock": rates[0], "halo": rates[1]}
    row["fp8_layer"] = {"stock": rates[2], "halo": rates[3]}
    return row


def _backends() -> tuple[str, ...]:
    return ("wgmma", "mma") if torch.cuda.get_device_capability() == (9, 0) else ("mma",)


def _feed_forward(form: str) -> list[dict[str, Any]]:
    """Wan 14B's feed-forward. "stock_fused" is how newer ComfyUI calls an int8 one.

    Here "int8" weights have one scale each.
    """
    import comfy.ops
    from halo_support.diffusion import patcher_of, sampling, seeded_block

    from comfy_halo.patches import patch_model

    def build(operations: Any) -> torch.nn.Module:
        layer = partial(operations.Linear, device="cuda", dtype=BF16)
        return torch.nn.Sequential(layer(5120, 13824), torch.nn.GELU("tanh"), layer(13824, 5120))

    block = seeded_block(build, form, BF16, "cuda")
    up, _, down = block
    rows = []
    for tokens in TOKENS:
        x = torch.randn(1, tokens, 5120, device="cuda", dtype=BF16)
        feed_forward = partial(block, x)
        row: dict[str, Any] = {"format": form, "tokens": tokens, "feed_forward": {}}

        def measure(work: Callable[[], torch.Tensor]) -> dict[str, float]:
            return {"peak_gib": _peak_gib(work), "ms": round(1000 * seconds(work), 2)}

        row["feed_forward"]["stock"] = measure(feed_forward)
        if form != "fp8":
            row["feed_forward"]["stock_fused"] = measure(
                lambda x=x: comfy.ops.linear_input_act(down, up(x), "gelu_tanh")
            )
        with sampling(patch_model(patcher_of(block))) as call:
            row["feed_forward"]["halo"] = call(lambda options, work=feed_forward: measure(work))
        rows.append(row)
    return rows


def run() -> dict[str, Any]:
    layers = [_layer(*shape) for shape in SHAPES]
    gains = {
        form: {
            ours: round(
                statistics.geometric_mean(row[form][ours] / row[form]["stock"] for row in layers), 3
            )
            for ours in layers[0][form]
            if ours != "stock"
        }
        for form in ("int8", "convrot", "int8_one_scale", "fp8", "fp8_layer")
    }
    return {
        "comfy_kitchen": metadata.version("comfy-kitchen"),
        "layers_top_per_second": layers,
        "geometric_mean_gain": gains,
        "wan_14b": [row for form in ("int8", "convrot", "fp8") for row in _feed_forward(form)],
    }
