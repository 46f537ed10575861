"""One transformer block on the token ops, at the size of MiniMax H3's decoder, step by step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from timing import backend, kernel_seconds

TILES, TILE_TOKENS, HEADS, WIDTH, HIDDEN = 16, 1797, 32, 2048, 8192
TOKENS = TILES * TILE_TOKENS
#: A 1344x768x124 clip is 196 tiles through 36 blocks.
_BLOCKS_A_CLIP = 36 * 196 / TILES


def _random(*size: int) -> torch.Tensor:
    return torch.randn(size, device="cuda", dtype=torch.float16)


def _steps(weights: str) -> dict[str, Callable[[], None]]:
    from comfy_halo.kernels_native import tokens

    def layer(columns: int, depth: int) -> tokens.Linear:
        if weights == "fp16":
            return tokens.Dense(_random(columns, depth) * depth**-0.5, _random(columns))
        codes = (_random(columns, depth) * 35).clamp(-127, 127).to(torch.int8)
        scale = torch.full((columns, 1), depth**-0.5 / 35, device="cuda")
        return tokens.Layer(codes, scale, _random(columns), group=256)

    x, mixed, qkv = _random(TOKENS, WIDTH), _random(TOKENS, WIDTH), _random(TOKENS, 3 * WIDTH)
    ops = tokens.select_tokens(x.device, x.dtype, (torch.int8,) if weights == "int8" else ())
    assert ops.is_native, ops.reason
    first, second = layer(3 * WIDTH, WIDTH), layer(WIDTH, WIDTH)
    network = tokens.FeedForward((layer(2 * HIDDEN, WIDTH),), "swiglu", layer(WIDTH, HIDDEN))
    up, down = map(tokens.LinearShape.of, (*network.up, network.down))
    scratch = x.new_empty(tokens.feed_forward_bytes(TOKENS, [up], down, x.dtype), dtype=torch.uint8)
    norm, gate = tokens.Norm("rms", 1e-5, _random(WIDTH)), _random(WIDTH) / 10
    angles = _random(TILE_TOKENS, 24)
    rope = tokens.Rope("split", (tokens.RopeAxis(angles.cos(), angles.sin()),))
    q, k, v = qkv.view(TILES, TILE_TOKENS, HEADS, 3, -1).unbind(3)
    return {
        "norm_qkv": lambda: ops.linear(x, first, qkv, scratch, norm=norm),
        "norm_rope": lambda: ops.norm_rope(
            q.flatten(0, 1), k.flatten(0, 1), tokens.HeadNorm(1e-5), rope
        ),
        "attention": lambda: ops.attention(q, k, v, mixed.view(q.shape), finite=True),
        "projection": lambda: ops.linear(mixed, second, x, scratch, add=True, gate=gate),
        "feed_forward": lambda: ops.feed_forward(
            x, network, x, scratch, norm=norm, add=True, gate=gate
        ),
    }


def _block(name: str, weights: str) -> dict[str, Any]:
    with backend(name):
        steps = _steps(weights)
        whole = kernel_seconds(lambda: [step() for step in steps.values()])
        parts = {label: round(1000 * kernel_seconds(step, 8), 3) for label, step in steps.items()}
    return {
        "backend": name,
        "weights": weights,
        "milliseconds": {"block": round(1000 * whole, 3), **parts},
        "seconds_a_clip": round(whole * _BLOCKS_A_CLIP, 2),
    }


def run() -> Iterator[dict[str, Any]]:
    for name in ("wgmma", "mma") if torch.cuda.get_device_capability() == (9, 0) else ("mma",):
        for weights in ("fp16", "int8"):
            yield _block(name, weights)
