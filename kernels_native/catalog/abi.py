"""What the launchers and the device headers must agree on: parameter structs, sizes and codes.

Every kernel's translation unit checks its share of this against the headers (variants.py), where
the fields are explained. This module needs only the standard library, so the build can load it.
"""

from __future__ import annotations

from .params import (
    EXTERNAL_POINTER,
    F32,
    F64,
    I8,
    I32,
    I64,
    POINTER,
    U8,
    U16,
    U32,
    Array,
    Opaque,
    Struct,
)

# Each enumeration is in the order of its codes: the name in Python, then the header's.
DTYPES = {"float16": "kHalf", "bfloat16": "kBFloat", "float32": "kFloat"}
NORM_KINDS = {"none": "kNoNorm", "group": "kGroupNorm", "rms": "kRmsNorm"}
BORDERS = {"zero": "kZeroBorder", "reflect": "kReflect", "replicate": "kReplicate"}


def codes(enumeration: dict[str, str]) -> dict[str, int]:
    return {name: code for code, name in enumerate(enumeration)}


TENSOR_MAP = Opaque("TensorMap", size=128, alignment=64)
FRAME_LAYOUT = Struct("FrameLayout", row_stride=I64, pixel_stride=I32, dtype=I32)

# csrc/conv/
CONV_CHUNK, CONV_TILE_COLUMNS, CONV_TILE_WARPS = 32, 16, 8
CONV_BOX_COLUMNS = CONV_TILE_COLUMNS + 2
CONV_MAX_JOBS, CONV_MAX_SEGMENTS = 16, 52
CONV_AFFINE_ROWS = 5
CONV_WGMMA_MAX_STAGES, CONV_WGMMA_BYTES_BEFORE_STAGES = 16, 2048

CONV_SOURCE = Struct(
    "ConvSource",
    base=POINTER,
    layout=FRAME_LAYOUT,
    height=I32,
    width=I32,
    channels=I32,
    step_y=U16,
    step_x=U16,
    frame_shift=I32,
    box_rows=I32,
)
CONV_SEGMENT = Struct(
    "ConvSegment",
    weights=POINTER,
    tile_pitch=U32,
    frame=I32,
    y=I8,
    x=I8,
    rows=U8,
    columns=U8,
    source=U8,
    dtype=U8,
    chunks=U16,
)
CONV_JOB = Struct(
    "ConvJob",
    affine=POINTER,
    out=Array(POINTER, 4),
    residual=Array(POINTER, 4),
    stats=Array(POINTER, 4),
    edge_y=I32,
    edge_x=I32,
    phase_begin=Array(U8, 16),
)
CONV = Struct(
    "ConvParams",
    maps=Array(TENSOR_MAP, 2),
    sources=Array(CONV_SOURCE, 2),
    out=FRAME_LAYOUT,
    residual=FRAME_LAYOUT,
    height=I32,
    width=I32,
    channels=I32,
    job_count=I32,
    channel_tiles=I32,
    column_tiles=I32,
    pixel_tiles=I32,
    stats_pitch=I32,
    mix=Array(F32, 4),
    pixel_stages=I32,
    pixel_stage_bytes=I32,
    weight_stages=I32,
    weight_stage_bytes=I32,
    cluster=I32,
    stagger_cycles=I32,
    jobs=Array(CONV_JOB, CONV_MAX_JOBS),
    segments=Array(CONV_SEGMENT, CONV_MAX_SEGMENTS),
)

PACK_TAP = Struct("PackTap", offset=I32, packed_offset=U32, chunk_pitch=U32, centre=I32)
PACK_SOURCE = Struct(
    "PackSource",
    weights=EXTERNAL_POINTER,
    out_stride=I64,
    in_stride=I64,
    time_stride=I64,
    row_stride=I64,
    channels=I32,
    dtype=I32,
    packed_dtype=I32,
    taps=I32,
    time_taps=I32,
    input_tile=I32,
    frame_pitch=U32,
    tap=Array(PACK_TAP, 12),
)
PACK = Struct(
    "PackParams",
    sources=Array(PACK_SOURCE, 2),
    packed=POINTER,
    affine=POINTER,
    bias=EXTERNAL_POINTER,
    bias_rows=I32,
    bias_dtype=I32,
    channels=I32,
    tile_channels=I32,
    tile_pitch=U32,
    transformed=I32,
    transform=Array(F32, 6, 3),
    sum_factor=F32,
    bias_factor=F32,
    skip_ratio=F32,
)

# csrc/attention/
ATTENTION_JOBS, ATTENTION_CLUSTER = 4, 2
ATTENTION_QUERIES, ATTENTION_KEYS, ATTENTION_CHUNK = 128, 128, 64
ATTENTION_SHARED_BYTES = 226 * 1024

ATTENTION = Struct(
    "AttentionParams",
    query_maps=Array(TENSOR_MAP, ATTENTION_JOBS),
    context_maps=Array(TENSOR_MAP, ATTENTION_JOBS),
    outputs=Array(POINTER, ATTENTION_JOBS),
    queries=I32,
    keys=I32,
    dtype=I32,
    log2_scale=F32,
)

# csrc/norm/
NORM_MAX_FRAMES, NORM_MAX_INPUT_TILE = 48, 6
NORM_PIXELS_PER_THREAD, MODULATE_ROWS = 4, 4
_NORM_TABLE = Array(POINTER, NORM_MAX_FRAMES)

NORM = Struct(
    "NormParams",
    in_layout=FRAME_LAYOUT,
    out_layout=FRAME_LAYOUT,
    gain=POINTER,
    shift=POINTER,
    height=I32,
    width=I32,
    channels=I32,
    out_width=I32,
    top=I32,
    left=I32,
    item_step=I32,
    border=I32,
    kind=I32,
    slope=F32,
    offset=F32,
    groups_per_channel=F32,
    eps=F32,
    floor=F32,
    transform=Array(F32, NORM_MAX_INPUT_TILE, NORM_MAX_INPUT_TILE),
    inputs=_NORM_TABLE,
    outputs=_NORM_TABLE,
    stats=_NORM_TABLE,
)
MODULATE = Struct(
    "ModulateParams",
    layout=FRAME_LAYOUT,
    by_layout=FRAME_LAYOUT,
    height=I32,
    width=I32,
    channels=I32,
    side=I32,
    top=I32,
    frames=_NORM_TABLE,
    by=_NORM_TABLE,
)
STATS_PARTIAL = Struct(
    "StatsPartialParams",
    layout=FRAME_LAYOUT,
    height=I32,
    width=I32,
    channels=I32,
    unit=I32,
    pitch=I32,
    rows=I32,
    inputs=_NORM_TABLE,
    partials=_NORM_TABLE,
)
STATS_FINISH = Struct(
    "StatsFinishParams",
    inverse_count=F64,
    run=I32,
    eps=F32,
    partials=_NORM_TABLE,
    stats=_NORM_TABLE,
)

# csrc/frame_io/
FRAME_IO_MAX_FRAMES, EMIT_MAX_FRAME_TAPS = 16, 3
INGEST_ROWS, COPY_BLOCK_BYTES = 8, 16384

STRIDED_LAYOUT = Struct(
    "StridedLayout", row_stride=I64, pixel_stride=I64, channel_stride=I64, channels=I32, dtype=I32
)
INGEST = Struct(
    "IngestParams",
    in_layout=STRIDED_LAYOUT,
    out_layout=FRAME_LAYOUT,
    height=I32,
    width=I32,
    out_channels=I32,
    in_height=I32,
    top=I32,
    taps=I32,
    scale=F32,
    offset=F32,
    inputs=Array(EXTERNAL_POINTER, FRAME_IO_MAX_FRAMES),
    outputs=Array(POINTER, FRAME_IO_MAX_FRAMES),
)
EMIT = Struct(
    "EmitParams",
    in_layout=FRAME_LAYOUT,
    out_layout=STRIDED_LAYOUT,
    bias=POINTER,
    not_finite=EXTERNAL_POINTER,
    height=I32,
    width=I32,
    frame_taps=I32,
    column_taps=I32,
    scale=F32,
    offset=F32,
    low=F32,
    high=F32,
    inputs=Array(POINTER, FRAME_IO_MAX_FRAMES, EMIT_MAX_FRAME_TAPS),
    outputs=Array(EXTERNAL_POINTER, FRAME_IO_MAX_FRAMES),
)
COPY = Struct(
    "CopyParams",
    outputs=Array(POINTER, FRAME_IO_MAX_FRAMES),
    inputs=Array(POINTER, FRAME_IO_MAX_FRAMES),
    bytes=Array(I64, FRAME_IO_MAX_FRAMES),
)
