"""RGB frames into an encoder's pixel format, on whichever device holds them."""

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.video.reformatter import ColorRange
from torch import Tensor

#: The most memory that converting takes, in bytes for each pixel of the frame.
WORKSPACE_PER_PIXEL = 72

BT709, SRGB, NO_MATRIX = 1, 13, 0  # code points of ITU-T H.273
_RED, _GREEN, _BLUE = 0.2126, 0.7152, 0.0722  # BT.709's shares of luma
#: The rows and columns that share a chroma sample, and the bits of a sample.
_YUV = {
    "yuv420p": ((2, 2), 8),
    "yuv420p10le": ((2, 2), 10),
    "p010le": ((2, 2), 10),
    "yuv422p10le": ((1, 2), 10),
    "yuv444p10le": ((1, 1), 10),
    "yuva444p10le": ((1, 1), 10),
}


def matrix_and_range(pixel_format: str) -> tuple[int, int]:
    return (BT709, ColorRange.MPEG) if pixel_format in _YUV else (NO_MATRIX, ColorRange.JPEG)


def video_frame(picture: Tensor, pixel_format: str) -> av.VideoFrame:
    """``picture`` is ``[H, W, C]`` in 0..1. Only the encoder's own bytes leave its device."""
    height, width, channels = picture.shape
    if channels not in (1, 3, 4):
        raise ValueError(
            f"the VAE gives {channels} channels a pixel; a video takes 1, 3 or 4. "
            "Connect the model's picture VAE."
        )
    frame = av.VideoFrame(width, height, pixel_format)
    wanted = len(frame.format.components)
    # NaN is black, as in Save Video.
    colours = picture.movedim(-1, 0)[:wanted].expand(wanted, -1, -1).nan_to_num(0).clamp_(0, 1)
    planes = _yuv(colours, pixel_format) if pixel_format in _YUV else _rgb(colours, pixel_format)
    for target, plane in zip(frame.planes, planes, strict=True):
        rows = plane.cpu().numpy().view(np.uint8)
        lines = np.frombuffer(memoryview(target), np.uint8).reshape(-1, target.line_size)
        lines[: len(rows), : rows.shape[1]] = rows
    frame.colorspace, frame.color_range = matrix_and_range(pixel_format)
    return frame


def _levels(values: Tensor, scale: float, offset: float, bits: int) -> Tensor:
    """Rounds in place. Sixteen bits come as int16, which every device has."""
    values.mul_(scale).add_(offset + 0.5)
    if bits == 16:
        values = values.to(torch.int32)
    dtype = torch.uint8 if bits == 8 else torch.int16
    return values.to(dtype, memory_format=torch.contiguous_format)


def _luma(rgb: Tensor) -> Tensor:
    return rgb[0].mul(_RED).add_(rgb[1], alpha=_GREEN).add_(rgb[2], alpha=_BLUE)


def _yuv(colours: Tensor, pixel_format: str) -> list[Tensor]:
    cell, bits = _YUV[pixel_format]
    unit, coarse = 2 ** (bits - 8), F.avg_pool2d(colours[None, :3], cell)[0]
    grey = _luma(coarse)
    planes = [
        _levels(_luma(colours), 219 * unit, 16 * unit, bits),
        _levels(coarse[2] - grey, 112 * unit / (1 - _BLUE), 128 * unit, bits),
        _levels(coarse[0] - grey, 112 * unit / (1 - _RED), 128 * unit, bits),
        *(_levels(alpha, 2**bits - 1, 0, bits) for alpha in colours[3:]),
    ]
    if pixel_format == "p010le":  # chroma in pairs, and the ten bits at the top of sixteen
        return [planes[0] << 6, torch.stack(planes[1:], -1).flatten(1) << 6]
    return planes


def _rgb(colours: Tensor, pixel_format: str) -> list[Tensor]:
    if pixel_format.endswith("be"):
        packed = _levels(colours.movedim(0, -1), 65535, 0, 16)
        return [packed.view(torch.uint8).view(len(packed), -1, 2).flip(-1).flatten(1)]
    if pixel_format.endswith("f32le"):  # floats are linear light, as EXR has them
        for plane in colours[:3]:
            curve = plane.add(0.055).div_(1.055).pow_(2.4)
            plane.copy_(torch.where(plane > 0.04045, curve, plane / 12.92))
    else:
        colours = _levels(colours, 65535, 0, 16)
    return [colours[index].contiguous() for index in (1, 2, 0, 3)[: len(colours)]]
