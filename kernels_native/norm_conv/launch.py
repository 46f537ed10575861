"""Launches a convolution that makes its own input (csrc/norm_conv/)."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from ..catalog import CONV_TILE_COLUMNS, ConvTile
from ..catalog import norm_conv as abi
from ..conv import FilterShape, Layout, TiledConv, prepare, winograd
from ..runtime import address, addresses, launch
from ..util import ceil_div, first_frame
from .spec import GROUP_BYTES, NormConvJob

#: Filters that are packed for this tile serve here too.
TILE = ConvTile("wgmma", abi.TILE_CHANNELS, abi.TILE_ROWS, 4)
#: The rounds of tiles whose input is made before the convolution starts.
_LEAD_ROUNDS = 1


@lru_cache(maxsize=64)
def _layout(shape: FilterShape) -> Layout:
    """One stage of weights makes way for the norm's gains and shifts."""
    layout = TiledConv(shape, replace(TILE, parks=True)).layout
    whole = layout.pipeline
    stages, used = whole.weight_stages - 1, whole.shared_bytes - whole.weight_stage_bytes
    return layout._replace(pipeline=whole._replace(weight_stages=stages, shared_bytes=used))


def run(job: NormConvJob) -> None:
    norm, conv, progress = job
    source = first_frame(norm.inputs)
    _, width, channels = source.shape
    if not (source.is_contiguous() and first_frame(norm.outputs).is_contiguous()):
        raise ValueError("this norm takes dense frames")
    layout = _layout(conv.filter.shape)
    main = prepare([conv], [layout])
    tiles_across = layout.channel_tiles * ceil_div(width, CONV_TILE_COLUMNS)
    lead_rows = TILE.rows * ceil_div(_LEAD_ROUNDS * main.blocks, tiles_across) + 2
    row_bytes, groups = source.nbytes // len(source), len(progress) - 1
    lead_groups = min(ceil_div(lead_rows * row_bytes, GROUP_BYTES), groups)
    present = tuple([frame is not None for frame in norm.inputs])
    rows = winograd.input_transform(4, norm.winograd_points, present)
    params = abi.AHEAD.pack(
        inputs=addresses([source if frame is None else frame for frame in norm.inputs]),
        outputs=addresses(norm.outputs),
        gain=address(norm.gain),
        shift=address(norm.shift),
        progress=address(progress),
        frame_bytes=source.nbytes,
        row_bytes=row_bytes,
        lead_groups=lead_groups,
        groups=groups,
        log2_lanes=(channels // abi.LANE_CHANNELS).bit_length() - 1,
        inverse_channels=1 / channels,
        eps=norm.shape.eps,
        floor=norm.shape.floor,
        first=rows[0][::2],
        inner=(*rows[1][1:5], *rows[3][1:5]),
        last=rows[5][1::2],
    )
    launch(abi.LEAD, source.device, (lead_groups * abi.GROUP_UNITS // abi.LEAD_WARPS, 1, 1), params)
    main._replace(params=abi.NORM_CONV.pack(conv=main.params, norm=params)).launch(abi.MAIN)
