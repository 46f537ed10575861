"""Launches the token passes' kernels (csrc/token_passes/).

Each function takes what its twin in reference.py takes, and hands that twin, with a warning, any
call whose layout the kernel cannot read.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from ..catalog import TOKEN_MAP, TOKEN_NORMS, TOKEN_ROPE, TOKEN_TURN, abi, token_abi
from ..linear import GROUPS, Layer, Quantized
from ..log import warn_once
from ..runtime import DTYPE_CODES, address, launch
from ..util import ceil_div, round_up
from . import reference
from .spec import ActivationName, HeadNorm, Norm, NormedTurn, Rope

_FUNCTIONS = abi.codes(token_abi.FUNCTIONS)
#: Of a block whose warps each hold one or more whole tokens.
_NARROW_NORM_THREADS = 128
#: How far ahead of its own token a norm asks L2 to fetch.
_PREFETCH_BYTES = 4 << 20
_UNALIGNED = "its channels are not aligned runs of 8 in one 16-bit dtype"


def _is_aligned(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    size = tensor.element_size()
    return inner == 1 and not (tensor.data_ptr() % 16 or any(n * size % 16 for n in outer))


def _are_vectors(first: Tensor, *rest: Tensor) -> bool:
    return first.element_size() == 2 and all(
        each.dtype == first.dtype and each.shape[-1] % 8 == 0 and _is_aligned(each)
        for each in (first, *rest)
    )


def _announce(what: str, reason: str) -> None:
    warn_once(f"{what} runs on torch, because {reason}")


def _readable(table: Tensor | None) -> Tensor | None:
    """Usually the very same tensor. The caller holds a copy until its launch is queued."""
    if table is None or (table.dtype in DTYPE_CODES and _is_aligned(table)):
        return table
    return table.new_empty(table.shape, dtype=torch.float32).copy_(table)


def _table(table: Tensor | None) -> bytes:
    if table is None:
        return b""
    row_stride = table.stride(0) * table.element_size() if table.dim() == 2 else 0
    return token_abi.TABLE.pack(
        base=table.data_ptr(), row_stride=row_stride, dtype=DTYPE_CODES[table.dtype]
    )


def _norm_refusal(x: Tensor, *others: Tensor) -> str | None:
    if x.shape[1] > token_abi.NORM_MAX_CHANNELS:
        return f"it has more than {token_abi.NORM_MAX_CHANNELS} channels"
    return None if _are_vectors(x, *others) else _UNALIGNED


def normalise(x: Tensor, norm: Norm, out: Tensor) -> None:
    if reason := _norm_refusal(x, out):
        _announce("a norm", reason)
        reference.normalise(x, norm, out)
    else:
        _launch_norm("values", x, norm, out)


def normalise_and_quantize(x: Tensor, norm: Norm, layer: Layer, out: Quantized) -> None:
    reason = _norm_refusal(x)
    if layer.group and layer.group not in GROUPS:
        reason = f"no kernel rotates ConvRot groups of {layer.group}"
    if reason:
        _announce("a norm", reason)
        reference.normalise_and_quantize(x, norm, layer, out)
    else:
        fp8_scale = None if layer.input_scale is None else layer.input_scale.float()
        kind = "fp8" if layer.is_fp8 else "int8"
        _launch_norm(kind, x, norm, out.codes, out.scales, fp8_scale, layer.group)


def _launch_norm(
    kind: str,
    x: Tensor,
    norm: Norm,
    out: Tensor,
    scales: Tensor | None = None,
    fp8_scale: Tensor | None = None,
    rotation_group: int = 0,
) -> None:
    tokens, channels = x.shape
    # Eight threads share each 256 channels, as the rotation needs.
    needed = max(ceil_div(channels, token_abi.NORM_OUTPUTS[kind][1]), 8)
    if needed <= 32:
        token_threads, threads = 1 << (needed - 1).bit_length(), _NARROW_NORM_THREADS
    else:
        token_threads = threads = round_up(needed, 32)
    gain, bias, scale, shift = map(_readable, (norm.gain, norm.bias, norm.scale, norm.shift))
    params = token_abi.NORM.pack(
        x=x.data_ptr(),
        out=out.data_ptr(),
        x_stride=2 * x.stride(0),
        out_stride=out.element_size() * out.stride(0),
        gain=_table(gain),
        bias=_table(bias),
        scale=_table(scale),
        shift=_table(shift),
        scales=address(scales),
        fp8_scale=address(fp8_scale),
        tokens=tokens,
        channels=channels,
        dtype=DTYPE_CODES[x.dtype],
        token_threads=token_threads,
        block_tokens=threads // token_threads,
        log2_token_pitch=(token_threads - 1).bit_length(),
        tokens_ahead=_PREFETCH_BYTES // (2 * channels),
        centred=norm.kind == "layer",
        first_token=norm.first_token,
        group_tokens=norm.group_tokens,
        rotation_group=rotation_group,
        eps=norm.eps,
    )
    grid = (ceil_div(tokens, threads // token_threads), 1, 1)
    launch(TOKEN_NORMS[kind].name, x.device, grid, params, threads=threads)


def activate(x: Tensor, activation: ActivationName, out: Tensor) -> None:
    if _are_vectors(x, out):
        up = x[:, out.shape[1] :] if activation == "swiglu" else None
        _launch_map(activation, x, up, None, out)
    else:
        _announce("an activation", _UNALIGNED)
        reference.activate(x, activation, out)


def add(values: Tensor, gate: Tensor | None, out: Tensor) -> None:
    if _are_vectors(values, out):
        _launch_map("add", values, out, _readable(gate), out)
    else:
        _announce("a residual", _UNALIGNED)
        reference.add(values, gate, out)


def _launch_map(
    function: str, a: Tensor, b: Tensor | None, gate: Tensor | None, out: Tensor
) -> None:
    tokens, channels = out.shape
    params = token_abi.MAP.pack(
        a=a.data_ptr(),
        b=address(b),
        out=out.data_ptr(),
        a_stride=2 * a.stride(0),
        b_stride=0 if b is None else 2 * b.stride(0),
        out_stride=2 * out.stride(0),
        gate=_table(gate),
        tokens=tokens,
        channels=channels,
        dtype=DTYPE_CODES[out.dtype],
        function=_FUNCTIONS[function],
    )
    threads = ceil_div(tokens, token_abi.MAP_TOKENS) * (channels // 8)
    launch(TOKEN_MAP.name, out.device, (ceil_div(threads, TOKEN_MAP.threads), 1, 1), params)


def _rope_refusal(q: Tensor, k: Tensor, rope: Rope | None) -> str | None:
    if q.shape[2] > token_abi.ROPE_MAX_WIDTH:
        return f"its heads are wider than {token_abi.ROPE_MAX_WIDTH}"
    if rope is not None:
        if len(rope.axes) > token_abi.ROPE_MAX_AXES:
            return f"it has more than {token_abi.ROPE_MAX_AXES} axes"
        if rope.pairing == "split" and rope.pairs % 8:
            return "its split pairs are not a multiple of 8"
        for cos, sin, _ in rope.axes:
            if cos.dtype not in DTYPE_CODES or (cos.dtype, cos.stride()) != (
                sin.dtype,
                sin.stride(),
            ):
                return "its tables are not 16- or 32-bit floats, with cos and sin laid out alike"
    return None if _are_vectors(q, k) else _UNALIGNED


def _heads(x: Tensor, gain: Tensor | None) -> bytes:
    return token_abi.ROPE_HEADS_OF.pack(
        base=x.data_ptr(),
        token_stride=2 * x.stride(0),
        head_stride=2 * x.stride(1),
        gain=_table(gain),
    )


def _axes(rope: Rope) -> list[bytes]:
    ends = itertools.accumulate(axis.cos.shape[1] for axis in rope.axes)
    return [
        token_abi.ROPE_AXIS.pack(
            cos=cos.data_ptr(),
            sin=sin.data_ptr(),
            position_stride=cos.stride(0),
            pair_stride=cos.stride(1),
            positions=len(cos),
            repeat=repeat,
            end=end,
            dtype=DTYPE_CODES[cos.dtype],
        )
        for (cos, sin, repeat), end in zip(rope.axes, ends, strict=True)
    ]


def norm_rope(q: Tensor, k: Tensor, norm: HeadNorm | None, rope: Rope | None) -> None:
    if reason := _rope_refusal(q, k, rope):
        _announce("RoPE", reason)
        reference.norm_rope(q, k, norm, rope)
        return
    tokens, heads, width = q.shape
    log2_head_threads = (width // 8 - 1).bit_length()
    gains = [None, None] if norm is None else [_readable(norm.q_gain), _readable(norm.k_gain)]
    params = token_abi.ROPE.pack(
        q=_heads(q, gains[0]),
        k=_heads(k, gains[1]),
        axes=[] if rope is None else _axes(rope),
        tokens=tokens,
        heads=heads,
        width=width,
        dtype=DTYPE_CODES[q.dtype],
        log2_head_threads=log2_head_threads,
        pairs=0 if rope is None else rope.pairs,
        split=rope is not None and rope.pairing == "split",
        normalised=norm is not None,
        eps=0 if norm is None else norm.eps,
    )
    threads = tokens * ceil_div(heads, token_abi.ROPE_HEADS) << log2_head_threads
    launch(TOKEN_ROPE.name, q.device, (ceil_div(threads, TOKEN_ROPE.threads), 1, 1), params)


def _turn_threads(x: Tensor) -> int:
    return round_up(ceil_div(x.shape[1], token_abi.TURN_HEADS) * (x.shape[2] // 16), 32)


def _turn_refusal(x: Tensor, matrices: Tensor) -> str | None:
    if x.shape[2] % 16:
        return "its heads' width is not a multiple of 16"
    if _turn_threads(x) > TOKEN_TURN.threads:
        return "a token has more values than a thread block holds"
    is_packed = matrices.dtype in DTYPE_CODES and matrices.stride()[2:] == (4, 2, 1)
    if not (is_packed and _is_aligned(matrices[:, :, 0, 0])):
        return "a head's matrices are not one aligned run of 16- or 32-bit floats"
    return None if _are_vectors(x) else _UNALIGNED


def norm_turn(x: Tensor, turn: NormedTurn) -> None:
    tokens, heads, width = x.shape
    matrices = turn.matrices.expand(-1, heads, -1, -1, -1)
    if reason := _turn_refusal(x, matrices):
        _announce("RoPE", reason)
        reference.norm_turn(x, turn)
        return
    gain = _readable(turn.gain)
    params = token_abi.TURN.pack(
        x=x.data_ptr(),
        matrices=matrices.data_ptr(),
        token_stride=2 * x.stride(0),
        matrices_token_stride=matrices.element_size() * matrices.stride(0),
        gain=_table(gain),
        head_stride=2 * x.stride(1),
        matrices_head_stride=matrices.element_size() * matrices.stride(1),
        heads=heads,
        width=width,
        dtype=DTYPE_CODES[x.dtype],
        matrices_dtype=DTYPE_CODES[matrices.dtype],
        split=turn.pairing == "split",
        eps=turn.eps,
    )
    launch(TOKEN_TURN.name, x.device, (tokens, 1, 1), params, threads=_turn_threads(x))
