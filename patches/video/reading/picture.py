"""A decoded frame into upright RGB, with the values that Get Video Components gives."""

import struct
from fractions import Fraction
from typing import Any, NamedTuple, cast

import av
import numpy as np
import torch
from av.filter import Graph
from av.video.reformatter import VideoReformatter
from torch import Tensor

# ComfyUI reads these through 8 bits, and all others as floats.
_BYTE_FORMATS = {"yuvj420p", "yuvj422p", "yuvj444p", "rgb24", "rgba", "pal8"}
# FFmpeg's conversion to floats reads unset memory past a row of any other width.
_ALIGNMENT = 32


class Form(NamedTuple):
    """How a frame is stored."""

    height: int
    width: int
    has_alpha: bool
    bit_depth: int

    @staticmethod
    def of(frame: av.VideoFrame) -> "Form":
        parts = frame.format.components
        has_alpha = frame.format.name == "pal8" or any(part.is_alpha for part in parts)
        return Form(frame.height, frame.width, has_alpha, max(8, *(part.bits for part in parts)))


class Orientation(NamedTuple):
    """What shows a stored frame upright: its axes are swapped first, and then some are flipped."""

    is_swapped: bool = False
    flipped: tuple[int, ...] = ()

    @staticmethod
    def of(frame: av.VideoFrame) -> "Orientation":
        """The nearest of the eight to the frame's display matrix."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return Orientation()
        # A stored (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        is_swapped = abs(b) > abs(a)
        signs = (b, c) if is_swapped else (d, a)
        return Orientation(is_swapped, tuple(axis for axis in (0, 1) if signs[axis] < 0))


class Converter:
    """Gives float32 `[H, W, C]`. As in FFmpeg, a frame of another size is scaled to `form`."""

    def __init__(self, form: Form, orientation: Orientation, alpha: bool) -> None:
        self._form, self._orientation, self._alpha = form, orientation, alpha
        self._reformatter: Any = VideoReformatter()
        self._wideners: dict[str, Any] = {}

    def __call__(self, frame: av.VideoFrame) -> Tensor:
        height, width, has_alpha, _ = self._form
        if (frame.height, frame.width) != (height, width):
            frame = frame.reformat(width, height, interpolation="BICUBIC")
        if frame.format.name in _BYTE_FORMATS:
            values = self._values(frame, "rgba" if has_alpha else "rgb24") / 255
        else:
            wide = self._widened(frame) if width % _ALIGNMENT else frame
            values = self._values(wide, "gbrapf32le" if has_alpha else "gbrpf32le")
        values = values[:height, :width, : 3 + self._alpha]
        is_swapped, flipped = self._orientation
        values = values.transpose(0, 1) if is_swapped else values
        return (values.flip(flipped) if flipped else values).contiguous()

    def _values(self, frame: av.VideoFrame, pixel_format: str) -> Tensor:
        # PyAV 16 heeds the file's matrix and range only if it is told both sides of the conversion.
        sides = {"src_color_range": frame.color_range, "dst_colorspace": "ITU601"}
        values = self._reformatter.reformat(frame, format=pixel_format, **sides).to_ndarray()
        return torch.from_numpy(np.ascontiguousarray(values))

    def _widened(self, frame: av.VideoFrame) -> av.VideoFrame:
        """With its last row and column repeated, so that the edge's chroma stays its own."""
        if (graph := self._wideners.get(frame.format.name)) is None:
            right, bottom = -frame.width % _ALIGNMENT, -frame.height % _ALIGNMENT
            if right > frame.width or bottom > frame.height:  # which ComfyUI cannot read either
                raise ValueError(
                    f"The video is {frame.width}x{frame.height}, which FFmpeg cannot convert. "
                    f"Use one with sides of at least {_ALIGNMENT // 2}."
                )
            graph = self._wideners[frame.format.name] = Graph()
            graph.link_nodes(
                graph.add_buffer(None, frame.width, frame.height, frame.format, None, Fraction(1)),
                graph.add("pad", f"w={frame.width + right}:h={frame.height + bottom}"),
                graph.add("fillborders", f"right={right}:bottom={bottom}:mode=smear"),
                graph.add("buffersink"),
            ).configure()
        graph.push(frame)
        return cast(av.VideoFrame, graph.pull())
