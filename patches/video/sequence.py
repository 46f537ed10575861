"""Frames into numbered PNG or EXR files, several at a time."""

import contextlib
import os
import struct
import zlib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch

from .backlog import Backlog
from .formats import SEQUENCES, VideoSettings
from .mp4 import EDITOR_KEYS
from .pixels import video_frame

# Each thread holds a frame, and its file.
_MOST_THREADS = 16
_PNG_HEADER, _EXR_MAGIC = 33, 8  # bytes
_BT709_PRIMARIES = struct.pack("<8f", 0.64, 0.33, 0.3, 0.6, 0.15, 0.06, 0.3127, 0.329)


class SequenceWriter:
    """Creates `folder`, which must be new. Every file that it leaves there is whole."""

    def __init__(self, folder: Path, settings: VideoSettings) -> None:
        folder.mkdir()
        self.folder, self.frames = folder, 0
        self._codec, self._begun = SEQUENCES[settings.codec], 0
        self._tags = {key: text for key, text in settings.tags().items() if key in EDITOR_KEYS}
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        self._backlog = Backlog(threads, threads, self._save)

    def write(self, frames: torch.Tensor) -> None:
        for picture in frames:
            frame = video_frame(picture, self._codec.format_for(picture.shape[-1]))
            # A workflow can be larger than a frame, so only the first file has it.
            self._backlog.add(self._encoded, frame, {} if self._begun else self._tags)
            self._begun += 1

    def stop(self) -> None:
        try:
            self._backlog.finish()
        finally:
            if not self.frames:
                with contextlib.suppress(OSError):
                    self.folder.rmdir()

    def _encoded(self, frame: av.VideoFrame, tags: Mapping[str, str]) -> bytes:
        encoder: Any = av.CodecContext.create(self._codec.encoder, "w")
        encoder.width, encoder.height = frame.width, frame.height
        encoder.pix_fmt, encoder.time_base = frame.format.name, Fraction(1)
        encoder.options, encoder.thread_count = dict(self._codec.options), 1
        data = b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))
        return _tagged_png(data, tags) if self._codec.encoder == "png" else _tagged_exr(data, tags)

    def _save(self, data: bytes) -> None:
        path = self.folder / f"{self.frames + 1:06}.{self._codec.encoder}"
        file = path.open("xb")
        try:
            with file:
                file.write(data)
        except BaseException:
            path.unlink()
            raise
        self.frames += 1


def _tagged_png(data: bytes, tags: Mapping[str, str]) -> bytes:
    """PyAV's encoder has no way to be given text."""
    chunks = [b"sRGB\0", *(f"tEXt{key}\0{text}".encode() for key, text in tags.items())]
    added = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    return b"".join((data[:_PNG_HEADER], *added, data[_PNG_HEADER:]))


def _tagged_exr(data: bytes, tags: Mapping[str, str]) -> bytes:
    attributes = {"chromaticities\0chromaticities\0": _BT709_PRIMARIES}
    attributes |= {f"{key}\0string\0": text.encode() for key, text in tags.items()}
    added = b"".join(
        name.encode() + struct.pack("<I", len(value)) + value for name, value in attributes.items()
    )
    end = _EXR_MAGIC
    while data[end]:  # past an attribute's name, type, size and value
        end = data.index(0, data.index(0, end) + 1) + 1
        end += 4 + struct.unpack_from("<I", data, end)[0]
    # A table of the blocks' places in the file follows, up to the first block.
    (first,) = struct.unpack_from("<Q", data, end + 1)
    places = struct.iter_unpack("<Q", data[end + 1 : first])
    table = (struct.pack("<Q", place + len(added)) for (place,) in places)
    return b"".join((data[:end], added, b"\0", *table, data[first:]))
