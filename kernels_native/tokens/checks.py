"""Refuses arguments whose sizes disagree, which a kernel would follow past a tensor's end."""

from __future__ import annotations

from torch import Tensor

from ..linear import Layer, Linear
from ..token_passes import HeadNorm, Norm, NormedTurn, Rope


def check_size(name: str, tensor: Tensor | None, like: Tensor, *size: int) -> None:
    """``like`` is on the device that it must be on."""
    if tensor is None:
        return
    if tensor.shape != size:
        raise ValueError(f"{name} is {list(tensor.shape)}, and must be {list(size)}")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, and must be on {like.device}")


def check_norm(x: Tensor, norm: Norm) -> None:
    tokens, channels = x.shape
    check_size("a norm's gain", norm.gain, x, channels)
    check_size("a norm's bias", norm.bias, x, channels)
    if norm.group_tokens < 1 or norm.first_token < 0:
        raise ValueError("a norm's group_tokens must be positive, and its first_token not negative")
    groups = (norm.first_token + tokens - 1) // norm.group_tokens + 1
    for name, table in (("a norm's scale", norm.scale), ("a norm's shift", norm.shift)):
        rows = (max(len(table), groups),) if table is not None and table.dim() == 2 else ()
        check_size(name, table, x, *rows, channels)


def check_layer(x: Tensor, layer: Linear, gate: Tensor | None, out: Tensor) -> None:
    """``x`` is the GEMM's operand, or its codes."""
    (tokens, in_channels), out_channels = x.shape, len(layer.weight)
    check_size("a layer's weight", layer.weight, x, out_channels, in_channels)
    if layer.weight.dtype != x.dtype:
        raise ValueError(f"a layer's weight is {layer.weight.dtype}, and its input is {x.dtype}")
    check_size("a layer's output", out, x, tokens, out_channels)
    check_size("a layer's bias", layer.bias, x, out_channels)
    check_size("a layer's gate", gate, x, out_channels)
    if isinstance(layer, Layer):
        scales = 1 if layer.scale.numel() == 1 else out_channels
        check_size("a layer's scale", layer.scale.reshape(-1), x, scales)


def check_heads(q: Tensor, k: Tensor, norm: HeadNorm | None, rope: Rope | None) -> None:
    tokens, heads, width = q.shape
    check_size("k", k, q, tokens, heads, width)
    if norm is not None:
        check_size("q's gain", norm.q_gain, q, width)
        check_size("k's gain", norm.k_gain, q, width)
    if rope is not None:
        if 2 * rope.pairs > width:
            raise ValueError(f"RoPE has {rope.pairs} pairs, and a head has {width} values")
        for cos, sin, repeat in rope.axes:
            positions, pairs = cos.shape
            check_size("RoPE's cos", cos, q, max(positions, 1), pairs)
            check_size("RoPE's sin", sin, q, positions, pairs)
            if repeat < 1:
                raise ValueError(f"a RoPE axis repeats {repeat} times, and must at least once")


def check_turn(x: Tensor, turn: NormedTurn) -> None:
    tokens, heads, width = x.shape
    if width % 2:
        raise ValueError(f"RoPE turns pairs, and a head has {width} values")
    check_size("a norm's gain", turn.gain, x, heads * width)
    tables = 1 if turn.matrices.shape[1:2] == (1,) else heads
    check_size("RoPE's table", turn.matrices, x, tokens, tables, width // 2, 2, 2)
