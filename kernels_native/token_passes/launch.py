"""Launches the token passes' kernels (csrc/token_passes/).

Each function takes what its twin in reference.py takes, and hands that twin, with a warning, any
call whose layout the kernel cannot read.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from ..catalog import QK_NORM_ROPE, TOKEN_MAP, TOKEN_NORMS, TOKEN_ROPE, WEIGHT_CAST, abi, token_abi
from ..linear import FP8, GROUPS, Activation, GatedProduct, Layer, Quantized
from ..log import warn_once
from ..runtime import DTYPE_CODES, address, launch
from ..util import ceil_div, round_up
from . import reference
from .spec import GatedResidual, HeadNorm, Norm, QKNorm, Rope, RopeMatrices

_QK_NORM_KINDS = abi.codes(token_abi.QK_NORM_KINDS)
#: Of a block whose warps each hold one or more whole tokens.
_NARROW_NORM_THREADS = 128
#: Of a block whose heads are normalised one by one.
_HEAD_NORM_THREADS = 128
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


def _residual_gate(residual: GatedResidual | None, gate: Tensor | None) -> bytes:
    """``gate`` is the residual's, made readable."""
    if residual is None:
        return b""
    return token_abi.RESIDUAL_GATE.pack(
        table=_table(gate), first_token=residual.first_token, group_tokens=residual.group_tokens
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
    residual: GatedResidual | None = None,
) -> None:
    tokens, channels = x.shape
    # Eight threads share each 256 channels, as the rotation needs.
    needed = max(ceil_div(channels, token_abi.NORM_OUTPUTS[kind][1]), 8)
    if needed <= 32:
        token_threads, threads = 1 << (needed - 1).bit_length(), _NARROW_NORM_THREADS
    else:
        token_threads = threads = round_up(needed, 32)
    gain, bias, scale, shift = map(_readable, (norm.gain, norm.bias, norm.scale, norm.shift))
    hidden, gate = (None, None) if residual is None else (residual.hidden, _readable(residual.gate))
    params = token_abi.NORM.pack(
        x=x.data_ptr(),
        out=out.data_ptr(),
        residual=address(hidden),
        x_stride=2 * x.stride(0),
        out_stride=out.element_size() * out.stride(0),
        residual_stride=0 if hidden is None else 2 * hidden.stride(0),
        gain=_table(gain),
        bias=_table(bias),
        scale=_table(scale),
        shift=_table(shift),
        gate=_residual_gate(residual, gate),
        scales=address(scales),
        fp8_scale=address(fp8_scale),
        tokens=tokens,
        channels=channels,
        dtype=DTYPE_CODES[x.dtype],
        token_threads=token_threads,
        block_tokens=threads // token_threads,
        log2_token_pitch=(token_threads - 1).bit_length(),
        tokens_ahead=_PREFETCH_BYTES // (2 * channels * (1 if hidden is None else 2)),
        centred=norm.kind == "layer",
        first_token=norm.first_token,
        group_tokens=norm.group_tokens,
        rotation_group=rotation_group,
        to_halves=out.dtype == torch.float16,
        eps=norm.eps,
    )
    grid = (ceil_div(tokens, threads // token_threads), 1, 1)
    launch(TOKEN_NORMS[kind].name, x.device, grid, params, threads=threads)


def activate(x: Tensor, activation: Activation, out: Tensor) -> None:
    product = GatedProduct.of(x, activation)
    if product and _are_vectors(out, *product.matrices):
        _launch_map(product, None, out)
    else:
        _announce("an activation", _UNALIGNED if product else "no kernel takes such a gate")
        reference.activate(x, activation, out)


def add_residual(x: Tensor, norm: Norm | None, residual: GatedResidual, out: Tensor) -> None:
    if norm is None:
        reason = None if _are_vectors(x, residual.hidden, out) else _UNALIGNED
    else:
        reason = _norm_refusal(x, residual.hidden, out)
    if reason:
        _announce("a residual", reason)
        reference.add_residual(x, norm, residual, out)
    elif norm is None:
        _launch_map(GatedProduct(x, residual.hidden), residual, out)
    else:
        _launch_norm("values", x, norm, out, residual=residual)


def _launch_map(of: GatedProduct, residual: GatedResidual | None, out: Tensor) -> None:
    tokens, channels = out.shape
    gate = None if residual is None else _readable(residual.gate)
    params = token_abi.MAP.pack(
        of=of.pack(),
        out=out.data_ptr(),
        out_stride=2 * out.stride(0),
        gate=_residual_gate(residual, gate),
        tokens=tokens,
        channels=channels,
        dtype=DTYPE_CODES[out.dtype],
        is_residual=residual is not None,
    )
    threads = ceil_div(tokens, token_abi.MAP_TOKENS) * (channels // 8)
    launch(TOKEN_MAP.name, out.device, (ceil_div(threads, TOKEN_MAP.threads), 1, 1), params)


def cast(weight: Tensor, scale: Tensor | None, out: Tensor) -> None:
    is_aligned = weight.stride(1) == 1 and (weight.data_ptr() | weight.stride(0)) % 8 == 0
    if not (is_aligned and _are_vectors(out)):
        _announce("a cast of fp8 weights", _UNALIGNED)
        reference.cast(weight, scale, out)
        return
    rows, columns = weight.shape
    if scale is not None:
        scale = (scale if scale.dtype in DTYPE_CODES else scale.float()).reshape(-1)
    params = token_abi.CAST.pack(
        codes=weight.data_ptr(),
        out=out.data_ptr(),
        scales=address(scale),
        codes_stride=weight.stride(0),
        out_stride=2 * out.stride(0),
        rows=rows,
        columns=columns,
        dtype=DTYPE_CODES[out.dtype],
        scale_step=0 if scale is None or len(scale) == 1 else scale.stride(0),
        scale_dtype=0 if scale is None else DTYPE_CODES[scale.dtype],
        is_e4m3=weight.dtype == FP8,
    )
    threads = ceil_div(rows, token_abi.CAST_ROWS) * (columns // 8)
    launch(WEIGHT_CAST.name, out.device, (ceil_div(threads, WEIGHT_CAST.threads), 1, 1), params)


def _rope_refusal(q: Tensor, k: Tensor, rope: Rope | None) -> str | None:
    if q.shape[2] > token_abi.MAX_HEAD_DIM:
        return f"its heads are wider than {token_abi.MAX_HEAD_DIM}"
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
    tokens, heads, head_dim = q.shape
    log2_head_threads = (head_dim // 8 - 1).bit_length()
    gains = [None, None] if norm is None else [_readable(norm.q_gain), _readable(norm.k_gain)]
    params = token_abi.ROPE.pack(
        q=_heads(q, gains[0]),
        k=_heads(k, gains[1]),
        axes=[] if rope is None else _axes(rope),
        tokens=tokens,
        heads=heads,
        head_dim=head_dim,
        dtype=DTYPE_CODES[q.dtype],
        log2_head_threads=log2_head_threads,
        pairs=0 if rope is None else rope.pairs,
        split=rope is not None and rope.pairing == "split",
        normalised=norm is not None,
        eps=0 if norm is None else norm.eps,
    )
    threads = tokens * ceil_div(heads, token_abi.ROPE_HEADS) << log2_head_threads
    launch(TOKEN_ROPE.name, q.device, (ceil_div(threads, TOKEN_ROPE.threads), 1, 1), params)


def _token_threads(x: Tensor) -> tuple[int, int]:
    """The threads that hold a token, and the base-2 logarithm of those that hold a head."""
    log2_head_threads = (x.shape[2] // 8 - 1).bit_length()
    return ceil_div(x.shape[1], token_abi.QK_HEADS) << log2_head_threads, log2_head_threads


def _qk_refusal(
    x: Tensor, norm: QKNorm | None, rope: RopeMatrices | None, out: Tensor
) -> str | None:
    if x.shape[2] > token_abi.MAX_HEAD_DIM:
        return f"its heads are wider than {token_abi.MAX_HEAD_DIM}"
    if norm is not None and norm.across_heads and _token_threads(x)[0] > QK_NORM_ROPE.threads:
        return "a token has more values than a thread block holds"
    if rope is not None and rope.matrices.dtype not in DTYPE_CODES:
        return "its matrices are not 16- or 32-bit floats"
    if rope is not None and rope.pairing == "split" and rope.matrices.shape[2] % 4:
        return "its split pairs are not a multiple of 4"
    return None if _are_vectors(x, out) else _UNALIGNED


def _strided_heads(x: Tensor) -> bytes:
    size = x.element_size()
    return token_abi.STRIDED_HEADS.pack(
        base=x.data_ptr(),
        token_stride=size * x.stride(0),
        head_stride=size * x.stride(1) if x.shape[1] > 1 else 0,
    )


def _matrix_fields(rope: RopeMatrices | None) -> dict[str, object]:
    if rope is None:
        zeros = "pair_stride", "row_stride", "column_stride", "packed", "pairs", "matrices_dtype"
        return {"matrices": b"", "positions": 1, "split": 0, **dict.fromkeys(zeros, 0)}
    matrices = rope.matrices
    positions, _, pairs = matrices.shape[:3]
    strides = matrices.stride()[2:]
    return {
        "matrices": _strided_heads(matrices),
        "pair_stride": strides[0],
        "row_stride": strides[1],
        "column_stride": strides[2],
        "packed": strides == (4, 2, 1) and pairs % 2 == 0 and _is_aligned(matrices[:, :, 0, 0]),
        "positions": positions,
        "pairs": pairs,
        "matrices_dtype": DTYPE_CODES[matrices.dtype],
        "split": rope.pairing == "split",
    }


def qk_norm_rope(x: Tensor, norm: QKNorm | None, rope: RopeMatrices | None, out: Tensor) -> None:
    if reason := _qk_refusal(x, norm, rope, out):
        _announce("RoPE", reason)
        reference.qk_norm_rope(x, norm, rope, out)
        return
    tokens, heads, head_dim = x.shape
    token_threads, log2_head_threads = _token_threads(x)
    across_heads, threads = norm is not None and norm.across_heads, _HEAD_NORM_THREADS
    if across_heads:
        token_threads = threads = round_up(token_threads, 32)
    gain, bias = (
        each if each is None or len(each) == head_dim else each.view(heads, head_dim)
        for each in map(_readable, (None, None) if norm is None else (norm.gain, norm.bias))
    )
    token_bytes = 2 * heads * head_dim + (0 if rope is None else rope.matrices[0].nbytes)
    params = token_abi.QK_NORM_ROPE.pack(
        x=_strided_heads(x),
        out=_strided_heads(out),
        gain=_table(gain),
        bias=_table(bias),
        **_matrix_fields(rope),
        tokens=tokens,
        heads=heads,
        head_dim=head_dim,
        dtype=DTYPE_CODES[x.dtype],
        log2_head_threads=log2_head_threads,
        groups=token_threads >> log2_head_threads,
        tokens_ahead=_PREFETCH_BYTES // token_bytes,
        norm=_QK_NORM_KINDS["none" if norm is None else norm.kind],
        across_heads=across_heads,
        eps=0 if norm is None else norm.eps,
    )
    grid = (ceil_div(tokens * token_threads, threads), 1, 1)
    launch(QK_NORM_ROPE.name, x.device, grid, params, threads=threads)
