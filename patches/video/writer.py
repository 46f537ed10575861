"""Frames and sound into an MP4 file, as they arrive.

The file is written in fragments: its index is spread through it, a second at a time. So memory does
not grow with its length, and whatever reached the disk before a failure can be played.
"""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from .mp4 import EDITOR_KEYS, Contents, indexed_copy
from .sound import Sound, SoundTrack, Warn

_logger = logging.getLogger("halo")


@dataclass(frozen=True)
class Codec:
    encoder: str
    pixel_format: str
    worst_crf: int  #: at quality 0
    best_crf: int  #: at quality 100
    options: Mapping[str, str] = field(default_factory=dict)
    tag: str | None = None
    least_side: int = 2


# Both keep colours true at a sharp cut. From preset 8 on, SVT-AV1 makes its mode decisions in 8
# bits, and 10-bit colours miss by more the lower the CRF. (hbd-mds mends that too, but can crash
# the process.) Its temporal filter blends neighbouring frames that differ only in hue.
_SVT_OPTIONS = {"preset": "7", "svtav1-params": "enable-tf=0"}

CODECS = {
    "h264": Codec("libx264", "yuv420p", 40, 8),
    # Apple's players take HEVC only under the hvc1 tag.
    "h265": Codec(
        "libx265", "yuv420p10le", 42, 10, {"x265-params": "log-level=error"}, "hvc1", least_side=16
    ),
    "vp9": Codec("libvpx-vp9", "yuv420p", 55, 10, {"b": "0", "cpu-used": "4", "row-mt": "1"}),
    # SVT-AV1 accepts smaller frames, but can then corrupt the heap.
    "av1": Codec("libsvtav1", "yuv420p10le", 55, 10, _SVT_OPTIONS, least_side=16),
}

_MUXER_OPTIONS = {
    # delay_moov lets the header record the encoders' delays, which keeps sound and picture in step.
    "movflags": "empty_moov+delay_moov+default_base_moof+use_metadata_tags",
    "frag_duration": "1000000",
    "flush_packets": "1",
    # Sound always waits for the picture. At a low frame rate the encoder lags by minutes, and sound
    # that ran ahead would force the header out before the video's parameters are known.
    "max_interleave_delta": "0",
}
_BT709, _SRGB = 1, 13  # code points of ITU-T H.273


@dataclass(frozen=True)
class VideoSettings:
    fps: float
    codec: str
    quality: int
    metadata: Mapping[str, Any]  #: each value is stored as JSON, as ComfyUI's Save Video does

    def __post_init__(self) -> None:
        if self.codec not in CODECS:
            raise ValueError(f"codec is {self.codec!r}; choose from {', '.join(CODECS)}")
        if (encoder := CODECS[self.codec].encoder) not in av.codecs_available:
            raise ValueError(
                f"codec {self.codec} needs {encoder}, which this PyAV was built without"
            )
        if not 0.01 <= self.fps <= 240:
            raise ValueError(f"fps is {self.fps}, but must be from 0.01 to 240")
        if not 0 <= self.quality <= 100:
            raise ValueError(f"quality is {self.quality}, but must be from 0 to 100")


class _Sink:
    """A new file that keeps a write error to itself, so that FFmpeg can still be shut down.

    It must seek: FFmpeg goes back to fill in a box's size, and a box that holds a workflow is
    larger than its buffer.
    """

    def __init__(self, path: Path) -> None:
        self.file = path.open("xb", buffering=0)
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        rest = memoryview(data)
        while rest and self.error is None:
            try:
                rest = rest[self.file.write(rest) :]
            except OSError as error:
                self.error = error
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()


class VideoWriter:
    """Creates `path`, which must be new. A full disk raises OSError from any of the methods."""

    def __init__(
        self,
        path: Path,
        settings: VideoSettings,
        sound: Sound | None = None,
        warn: Warn = _logger.warning,
    ) -> None:
        self.path = path
        self._settings = settings
        self._sound = sound
        self._warn = warn
        self._rate = Fraction(settings.fps).limit_denominator(1001)
        # The JSON is ASCII, so that NUL and lone surrogates get through FFmpeg's C strings.
        # Its keys ignore case and the last one wins, so the editor's go after other nodes'.
        entries = sorted(settings.metadata.items(), key=lambda entry: entry[0] in EDITOR_KEYS)
        self._metadata = {
            str(key).encode(errors="backslashreplace").decode(): json.dumps(value, default=str)
            for key, value in entries
        }
        self._frames = 0
        self._reformatter = VideoReformatter()
        self._container: Any = None
        self._sink = _Sink(path)

    @property
    def contents(self) -> Contents:
        return Contents(self._frames, self._rate, self._metadata)

    def write(self, frames: torch.Tensor) -> None:
        """Append CPU frames [n, H, W, C] in 0..1. Nothing of `frames` is kept after the call."""
        if self._container is None:
            self._open(*frames.shape[1:])
        for frame in frames:
            self._container.mux(self._video.encode(self._to_yuv(frame)))
            self._frames += 1
            self._container.mux(self._track.packets(self._frames / self._rate))
            if self._sink.error:
                raise self._sink.error

    def stop(self) -> None:
        """Write what the encoders still hold, and close the file as it is, in fragments."""
        with self._sink.file:
            if self._container is not None:
                with self._container:
                    if self._frames:
                        self._container.mux(self._last_video_packets())
                        self._container.mux(self._track.packets(self._frames / self._rate, True))
        if self._sink.error:
            raise self._sink.error

    def close(self) -> None:
        """Stop, and make the file an ordinary MP4."""
        self.stop()
        with indexed_copy(self.path, self.contents) as copy:
            copy.replace(self.path)

    def _last_video_packets(self) -> list[av.Packet]:
        packets: list[av.Packet] = self._video.encode(None)
        if self._frames < 3:
            # Until its third frame, x265 takes decoding times from memory that it has not set.
            # So few frames are never reordered: each is decoded when it is shown.
            for packet in packets:
                packet.dts = packet.pts
        return packets

    def _open(self, height: int, width: int, channels: int) -> None:
        if channels not in (1, 3, 4):
            raise ValueError(f"the VAE gives {channels} channels a pixel; a video takes 1, 3 or 4")
        if height % 2 or width % 2:
            raise ValueError(f"the frames are {width}x{height}; a video needs even sides")
        codec = CODECS[self._settings.codec]
        if min(height, width) < codec.least_side:
            raise ValueError(
                f"the frames are {width}x{height}; {self._settings.codec} needs sides of at least "
                f"{codec.least_side}"
            )
        self._container = av.open(self._sink, "w", format="mp4", options=_MUXER_OPTIONS)
        self._container.metadata.update(self._metadata)

        crf = codec.worst_crf + (codec.best_crf - codec.worst_crf) * self._settings.quality / 100
        options = {**codec.options, "crf": str(round(crf))}
        self._video = self._container.add_stream(codec.encoder, self._rate, options)
        context = self._video.codec_context
        context.width, context.height, context.pix_fmt = width, height, codec.pixel_format
        context.thread_type = "AUTO"
        context.colorspace, context.color_range = _BT709, ColorRange.MPEG
        context.color_primaries, context.color_trc = _BT709, _SRGB
        if codec.tag:
            context.codec_tag = codec.tag

        self._track = SoundTrack(self._container, self._sound, self._warn)

    def _to_yuv(self, frame: torch.Tensor) -> av.VideoFrame:
        pixel_format = self._video.codec_context.pix_fmt
        top, dtype, rgb_format = 255, torch.uint8, "rgb24"
        if pixel_format.endswith("10le"):
            top, dtype, rgb_format = 65535, torch.uint16, "rgb48le"
        rgb = frame[..., :3].expand(-1, -1, 3).mul(top).add_(0.5).clamp_(0, top)
        rgb.nan_to_num_(0)  # black, as in Save Video; casting NaN to an integer is undefined
        levels = rgb.to(dtype, memory_format=torch.contiguous_format).numpy()
        # Left to itself FFmpeg converts with the BT.601 matrix, whatever the stream is tagged as.
        yuv = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(levels, format=rgb_format),
            format=pixel_format,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        yuv.pts, yuv.time_base = self._frames, 1 / self._rate
        return yuv
