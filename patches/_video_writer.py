"""Frames and sound into an MP4 file, as they arrive.

The file is fragmented: its index is spread through it, a second at a time. So memory does not grow
with its length, and whatever reached the disk before a failure can be played.
"""

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter


@dataclass(frozen=True)
class Codec:
    encoder: str
    pixel_format: str
    worst_crf: int  #: at quality 0
    best_crf: int  #: at quality 100
    options: Mapping[str, str] = field(default_factory=dict)
    tag: str | None = None
    least_side: int = 2


CODECS = {
    "h264": Codec("libx264", "yuv420p", 40, 8),
    # Apple's players take HEVC only under the hvc1 tag.
    "h265": Codec(
        "libx265", "yuv420p10le", 42, 10, {"x265-params": "log-level=error"}, "hvc1", least_side=16
    ),
    "vp9": Codec("libvpx-vp9", "yuv420p", 55, 10, {"b": "0", "cpu-used": "4", "row-mt": "1"}),
    # SVT-AV1 accepts smaller frames, but can then corrupt the heap.
    "av1": Codec("libsvtav1", "yuv420p10le", 55, 10, {"preset": "8"}, least_side=16),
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
_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1"}
_AUDIO_RATE = 48000  # AAC takes only some rates; PyAV resamples the others to this one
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


@dataclass(frozen=True)
class Sound:
    waveform: torch.Tensor  #: [channels, samples]
    rate: int

    def __post_init__(self) -> None:
        if len(self.waveform) not in _LAYOUTS:
            raise ValueError(f"audio has {len(self.waveform)} channels, but must have 1, 2 or 6")
        if self.rate <= 0:
            raise ValueError(f"audio has the sample rate {self.rate}, which is not above zero")
        if not self.waveform.isfinite().all():
            raise ValueError("audio has samples that are NaN or infinite")


class _Sink:
    """A new file that keeps a write error to itself, so that FFmpeg can still be shut down."""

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


class VideoWriter:
    """Creates `path`, which must be new. A full disk raises OSError from `write` or `close`."""

    def __init__(self, path: Path, settings: VideoSettings, sound: Sound | None = None) -> None:
        self.path = path
        self._settings = settings
        self._sound = sound
        self._rate = Fraction(settings.fps).limit_denominator(1001)
        self._frames = 0
        self._samples = 0
        self._reformatter = VideoReformatter()
        self._container: Any = None
        self._sink = _Sink(path)

    def write(self, frames: torch.Tensor) -> None:
        """Append CPU frames [n, H, W, C] in 0..1. Nothing of `frames` is kept after the call."""
        if self._container is None:
            self._open(*frames.shape[1:])
        for frame in frames:
            self._container.mux(self._video.encode(self._to_yuv(frame)))
            self._frames += 1
            if self._sound is not None:
                self._catch_up_sound(self._sound)
            if self._sink.error:
                raise self._sink.error

    def close(self) -> None:
        """Write what the encoders still hold, and finish the file."""
        with self._sink.file:
            if self._container is not None:
                with self._container:
                    for stream in self._container.streams if self._frames else ():
                        self._container.mux(self._flush(stream))
        if self._sink.error:
            raise self._sink.error

    def _flush(self, stream: Any) -> list[av.Packet]:
        packets: list[av.Packet] = stream.encode(None)
        if stream.type == "video" and self._frames < 3:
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
        for key, value in self._settings.metadata.items():
            self._container.metadata[key] = json.dumps(value)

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

        if self._sound is not None:
            layout = _LAYOUTS[len(self._sound.waveform)]
            self._audio = self._container.add_stream("aac", _AUDIO_RATE, layout=layout)

    def _to_yuv(self, frame: torch.Tensor) -> av.VideoFrame:
        pixel_format = self._video.codec_context.pix_fmt
        top, dtype, rgb_format = 255, torch.uint8, "rgb24"
        if pixel_format.endswith("10le"):
            top, dtype, rgb_format = 65535, torch.uint16, "rgb48le"
        rgb = frame[..., :3].expand(-1, -1, 3).mul(top).add_(0.5).clamp_(0, top)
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

    def _catch_up_sound(self, sound: Sound) -> None:
        end = round(self._frames * sound.rate / self._rate)
        if end == self._samples:
            return
        piece = sound.waveform[:, self._samples : end].float().cpu()
        piece = torch.nn.functional.pad(piece, (0, end - self._samples - piece.shape[1]))
        frame = av.AudioFrame.from_ndarray(
            piece.contiguous().numpy(), format="fltp", layout=_LAYOUTS[len(piece)]
        )
        frame.sample_rate, frame.time_base = sound.rate, Fraction(1, sound.rate)
        frame.pts, self._samples = self._samples, end
        self._container.mux(self._audio.encode(frame))


def salvage(path: Path) -> int:
    """Cut an unfinished file back to its last whole fragment, and count the frames it holds."""
    size, position, whole = path.stat().st_size, 0, 0
    with path.open("r+b") as file:
        while position + 8 <= size:
            file.seek(position)
            length, kind = struct.unpack(">I4s", file.read(8))
            position += length
            if length < 8 or position > size:
                break
            if kind == b"mdat":
                whole = position
        file.truncate(whole)
    if not whole:
        return 0
    with av.open(str(path)) as container:
        return sum(packet.size > 0 for packet in container.demux(video=0))
