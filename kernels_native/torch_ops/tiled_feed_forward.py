"""Two quantized layers with an activation between them, a tile of tokens at a time.

Every step treats each row on its own, so the tile size changes nothing but time and memory.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..linear import CODE_ALIGNMENT, Activation, Layer, Quantized, tile_rows
from ..runtime import card
from ..util import on_device, round_up
from .checks import check_dtype, check_no_overlap, check_out
from .linear_checks import checked_activation, checked_layer
from .linear_steps import kernels_for, quantize
from .registration import register

WORKSPACE_BYTES = 256 << 20

_LAYER = "Tensor {0}, Tensor {0}_scale, Tensor? {0}_bias, int {0}_group, Tensor? {0}_input_scale"
_ARGUMENTS = f"Tensor x, {_LAYER.format('up')}, {_LAYER.format('down')}, str activation"


def feed_forward(x: Tensor, up: Layer, activation: str, down: Layer) -> Tensor:
    """``down(activation(up(x)))`` in x's dtype, to which the hidden values are also rounded."""
    result: Tensor = torch.ops.halo.feed_forward(
        x,
        up=up.weight,
        up_scale=up.scale,
        up_bias=up.bias,
        up_group=up.group,
        up_input_scale=up.input_scale,
        down=down.weight,
        down_scale=down.scale,
        down_bias=down.bias,
        down_group=down.group,
        down_input_scale=down.input_scale,
        activation=activation,
    )
    return result


def _allocate(x: Tensor, down: Tensor, **_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], down.shape[0]))


def _run(
    x: Tensor,
    up: Tensor,
    up_scale: Tensor,
    up_bias: Tensor | None,
    up_group: int,
    up_input_scale: Tensor | None,
    down: Tensor,
    down_scale: Tensor,
    down_bias: Tensor | None,
    down_group: int,
    down_input_scale: Tensor | None,
    activation: str,
    out: Tensor,
) -> None:
    first = checked_layer(Layer(up, up_scale, up_bias, up_group, up_input_scale), x.device)
    second = Layer(down, down_scale, down_bias, down_group, down_input_scale)
    _in_tiles(x, first, Activation(activation), checked_layer(second, x.device), out)


def _in_tiles(x: Tensor, up: Layer, activation: Activation, down: Layer, out: Tensor) -> None:
    device = x.device
    (width, depth), (columns, hidden_depth) = up.weight.shape, down.weight.shape
    checked_activation(x, Activation(), depth)
    checked_activation(x.new_empty((0, width)), activation, hidden_depth)
    check_out(out, (*x.shape[:-1], columns), device)
    check_dtype("out", out.dtype)
    check_no_overlap(out, {"x": x})
    if not out.numel():
        return
    x, out = x.reshape(-1, depth), out.view(-1, columns)

    with on_device(device):
        first, second = kernels_for(device, up), kernels_for(device, down)
        up, down = first.prepare(up), second.prepare(down)
        hidden_pitch = round_up(width * x.element_size(), 16)
        code_pitch = round_up(max(depth, hidden_depth), CODE_ALIGNMENT)
        row_bytes = code_pitch + hidden_pitch + 4
        gemms = (up.weight.shape, down.weight.shape)
        multiprocessors = card(device.index).multiprocessors if first.is_native else 1
        height = tile_rows(len(x), WORKSPACE_BYTES // row_bytes, gemms, multiprocessors)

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
            quantize(first, tile, Activation(), up, narrow)
            first.multiply(narrow, up, None, hidden[:rows])
            quantize(second, hidden[:rows], activation, down, wide)
            second.multiply(wide, down, None, result)


register("feed_forward", _ARGUMENTS, _allocate, _run)
