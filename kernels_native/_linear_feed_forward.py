"""Two quantized layers with an activation between them, a tile of tokens at a time.

Every step treats each row on its own, so the tile size changes nothing but time and memory.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ._frames import ceil_div, round_up
from ._launch import card
from ._linear_checks import check_input, check_layer
from ._linear_job import CODE_ALIGNMENT, Activation, Layer, Quantized
from ._linear_ops import backend_for
from ._register import register
from ._variants import LINEAR_TILE_ROWS
from ._views import check_out, on_device

WORKSPACE_BYTES = 256 << 20
_ROW_STEP = 2 * LINEAR_TILE_ROWS
_TILE_COLUMNS = 256
#: What starting and draining a product costs, in the depth that a wave covers meanwhile.
_LAUNCH_DEPTH = 3072

_LAYER = "Tensor {0}, Tensor {0}_scale, Tensor? {0}_bias, int {0}_group, Tensor? {0}_input_scale"
_ARGUMENTS = f"Tensor x, {_LAYER.format('up')}, {_LAYER.format('down')}, str activation"


def feed_forward(x: Tensor, up: Layer, activation: str, down: Layer) -> Tensor:
    """``down(activation(up(x)))`` in x's dtype, to which the hidden values are also rounded."""
    result: Tensor = torch.ops.halo.feed_forward(x, *up, *down, activation)
    return result


@lru_cache(maxsize=256)
def tile_rows(rows: int, most: int, products: tuple[torch.Size, ...], units: int) -> int:
    """The tile of at most ``most`` rows that leaves the fewest multiprocessors idle.

    ``products`` has each weight's shape. ``units`` blocks run at a time.
    """

    def cost(height: int) -> int:
        blocks = ceil_div(height, _ROW_STEP) * (_ROW_STEP // LINEAR_TILE_ROWS)
        return sum(
            ceil_div(blocks * ceil_div(columns, _TILE_COLUMNS), units) * depth + _LAUNCH_DEPTH
            for columns, depth in products
        )

    def total(height: int) -> int:
        whole, rest = divmod(rows, height)
        return whole * cost(height) + (cost(rest) if rest else 0)

    if rows <= max(most, _ROW_STEP):
        return rows
    return min(range(_ROW_STEP, max(most, _ROW_STEP) + 1, _ROW_STEP), key=total)


def _allocate(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], others[5].shape[0]))


def _run(x: Tensor, *others: Any) -> None:
    up, down = Layer(*others[:5]), Layer(*others[5:10])
    activation, out, device = Activation(others[10]), others[11], x.device
    check_layer(up, device)
    check_layer(down, device)
    (width, depth), (columns, hidden_depth) = up.weight.shape, down.weight.shape
    check_input(x, Activation(), depth)
    check_input(x.new_empty((0, width)), activation, hidden_depth)
    check_out(out, (*x.shape[:-1], columns), {"x": x})
    if not out.numel():
        return
    x, out = x.reshape(-1, depth), out.view(-1, columns)

    with on_device(device):
        first, second = backend_for(device, up), backend_for(device, down)
        up, down = first.prepare(up), second.prepare(down)
        hidden_pitch = round_up(width * x.element_size(), 16)
        code_pitch = round_up(max(depth, hidden_depth), CODE_ALIGNMENT)
        row_bytes = code_pitch + hidden_pitch + 4
        products = (up.weight.shape, down.weight.shape)
        units = card(device.index).multiprocessors if first.is_native else 1
        height = tile_rows(len(x), WORKSPACE_BYTES // row_bytes, products, units)

        workspace = x.new_empty(height * row_bytes, dtype=torch.uint8)
        sizes = [height * code_pitch, height * hidden_pitch, height * 4]
        codes, hidden, scales = workspace.split(sizes)
        hidden = hidden.view(x.dtype).view(height, -1)[:, :width]

        def quantized(layer: Layer, rows: int) -> Quantized:
            size = layer.weight.shape[1]
            pitch = round_up(size, CODE_ALIGNMENT)
            matrix = codes.view(layer.weight.dtype).as_strided((rows, size), (pitch, 1))
            return Quantized(matrix, scales.view(torch.float32)[:rows])

        for tile, result in zip(x.split(height), out.split(height), strict=True):
            rows = len(tile)
            narrow, wide = quantized(up, rows), quantized(down, rows)
            first.quantize(tile, Activation(), up, narrow)
            first.multiply(narrow, up, None, hidden[:rows])
            second.quantize(hidden[:rows], activation, down, wide)
            second.multiply(wide, down, None, result)


register("feed_forward", _ARGUMENTS, _allocate, _run)
