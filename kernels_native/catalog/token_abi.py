"""What the token ops' launchers and device headers must agree on, as in abi.py."""

from __future__ import annotations

from .abi import TENSOR_MAP
from .params import F32, I32, I64, POINTER, Array, Struct

FUNCTIONS = {"gelu_tanh": "kGeluOf", "swiglu": "kSwiGluOf", "add": "kGatedSum"}
#: By what the norm writes: the header's name for that, and the channels that a thread holds.
NORM_OUTPUTS = {"values": ("kValues", 32), "int8": ("kInt8Codes", 32), "fp8": ("kFp8Codes", 32)}
NORM_MAX_CHANNELS = 16384
MAP_TOKENS = 4
ROPE_HEADS, ROPE_MAX_AXES, ROPE_MAX_WIDTH = 4, 3, 256
TURN_THREADS, TURN_HEADS = 512, 2

TABLE = Struct("ChannelTable", base=POINTER, row_stride=I32, dtype=I32)
NORM = Struct(
    "TokenNormParams",
    x=POINTER,
    out=POINTER,
    x_stride=I64,
    out_stride=I64,
    gain=TABLE,
    bias=TABLE,
    scale=TABLE,
    shift=TABLE,
    scales=POINTER,
    fp8_scale=POINTER,
    tokens=I32,
    channels=I32,
    dtype=I32,
    token_threads=I32,
    block_tokens=I32,
    log2_token_pitch=I32,
    tokens_ahead=I32,
    centred=I32,
    first_token=I32,
    group_tokens=I32,
    rotation_group=I32,
    eps=F32,
)
MAP = Struct(
    "TokenMapParams",
    a=POINTER,
    b=POINTER,
    out=POINTER,
    a_stride=I64,
    b_stride=I64,
    out_stride=I64,
    gate=TABLE,
    tokens=I32,
    channels=I32,
    dtype=I32,
    function=I32,
)
ROPE_AXIS = Struct(
    "RopeAxis",
    cos=POINTER,
    sin=POINTER,
    position_stride=I32,
    pair_stride=I32,
    positions=I32,
    repeat=I32,
    end=I32,
    dtype=I32,
)
ROPE_HEADS_OF = Struct("RopeHeads", base=POINTER, token_stride=I64, head_stride=I64, gain=TABLE)
ROPE = Struct(
    "TokenRopeParams",
    q=ROPE_HEADS_OF,
    k=ROPE_HEADS_OF,
    axes=Array(ROPE_AXIS, ROPE_MAX_AXES),
    tokens=I32,
    heads=I32,
    width=I32,
    dtype=I32,
    log2_head_threads=I32,
    pairs=I32,
    split=I32,
    normalised=I32,
    eps=F32,
)
TURN = Struct(
    "TokenTurnParams",
    x=POINTER,
    matrices=POINTER,
    token_stride=I64,
    matrices_token_stride=I64,
    gain=TABLE,
    head_stride=I32,
    matrices_head_stride=I32,
    heads=I32,
    width=I32,
    dtype=I32,
    matrices_dtype=I32,
    split=I32,
    eps=F32,
)

HEAD_WIDTH, HEAD_QUERIES, HEAD_KEYS = 64, 192, 128
HEAD_SHARED_BYTES = 210 * 1024
HEAD_ATTENTION = Struct(
    "HeadAttentionParams",
    query_map=TENSOR_MAP,
    key_map=TENSOR_MAP,
    value_map=TENSOR_MAP,
    out=POINTER,
    batch_stride=I64,
    token_stride=I64,
    head_stride=I64,
    batch=I32,
    heads=I32,
    queries=I32,
    keys=I32,
    log2_scale=F32,
    limit=F32,
    for_nan=F32,
)
