"""A video file's frames, one at a time, with the values that Get Video Components gives."""

import contextlib
import io
import itertools
import math
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import comfy.model_management as management
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch import Tensor

from .sound import Warn

# ComfyUI reads these through 8 bits, and all others as floats.
_BYTE_FORMATS = {"yuvj420p", "yuvj422p", "yuvj444p", "rgb24", "rgba", "pal8"}
# FFmpeg's conversion to floats reads unset memory past a row of any other width.
_ALIGNMENT = 32
# Seconds by which a whole file's data may end before the length in its header.
_SLACK = 0.25
_AGAIN = "Copy or export it again."
# Before 19, which has no such option, PyAV refuses a file whose tags are not UTF-8.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_HDR_CURVES = {16: "PQ", 18: "HLG"}  # code points of ITU-T H.273

#: A frame's time is exact, so that its sound starts on the right sample.
Seconds = float | Fraction


@dataclass(frozen=True)
class Survey:
    frames: int
    height: int
    width: int
    has_alpha: bool
    rate: Fraction
    #: Where the first of the frames and the one after the last are, in seconds. None is the end.
    seconds: tuple[Seconds, Seconds | None]


class VideoFile:
    """`start` and `duration` are Trim Video's, in seconds. A duration of 0 is all the rest."""

    def __init__(self, source: str | io.BytesIO, start: float, duration: float) -> None:
        self._source, self._start, self._duration = source, start, duration
        self.name = "The video" if isinstance(source, io.BytesIO) else os.path.basename(source)
        self._threads, self._is_damaged, self._cut = "AUTO", False, ""

    def stored_size(self) -> tuple[int, int]:
        with self._opened() as container:
            return container.streams.video[0].width, container.streams.video[0].height

    def survey(self, first: int, count: int, warn: Warn) -> Survey:
        """Decodes the span, since a plan needs its exact length and headers only estimate that."""
        span = self._survey(first, count, warn)
        if self._is_damaged or self._cut:
            # With a thread for each frame, an error also costs the whole frames around it.
            self._threads = "SLICE"
            span = self._survey(first, count, lambda message: None)
        if self._cut:
            warn(f"{self.name} is cut short: {self._cut}. The frames before that are used.")
        elif self._is_damaged:
            warn(f"{self.name} is damaged. The frames that cannot be decoded are left out.")
        if isinstance(span, Survey):
            return span
        if span:
            raise ValueError(
                f"start_frame is {first}, but the video has only {span} frames. Lower it."
            )
        if self._start or self._duration:
            raise ValueError(
                f"{self.name} has no frame in the part that Trim Video chose, from "
                f"{self._start:g} s on. Change its start_time or duration."
            )
        raise ValueError(
            f"{self.name} has no frame that can be read: it is cut short or empty. {_AGAIN}"
        )

    def _survey(self, first: int, count: int, warn: Warn) -> Survey | int:
        """The number of frames in all, if the span has none."""
        start: Seconds = self._start
        seen, stop, form = 0, None, None
        with self._opened() as container:
            rate = Fraction(container.streams.video[0].average_rate or 1)
            if curve := _HDR_CURVES.get(container.streams.video[0].codec_context.color_trc):
                warn(
                    f"{self.name} is HDR ({curve}). Its values are read as they are, so the result "
                    "will look washed out. Convert it to SDR first."
                )
            for frame in self._decoded(container):
                management.throw_exception_if_processing_interrupted()
                time = _time(frame, self._start + seen / rate)
                if count and seen == first + count:
                    stop = time
                    break
                if seen == first:
                    start, form = time if first else start, _form(frame)
                if form and _form(frame)[:2] != form[:2]:
                    raise ValueError(
                        f"{self.name} changes its size at frame {seen}. Choose frames of one size "
                        "with start_frame and frame_count."
                    )
                seen += 1
        return seen if form is None else Survey(seen - first, *form, rate, (start, stop))

    def frames(self, first: int, count: int, alpha: bool) -> Generator[Tensor, None, None]:
        """Upright float32 `[H, W, 3]`, or 4 with `alpha`."""
        convert, made = _Converter(), 0
        with self._opened() as container:
            for frame in itertools.islice(self._decoded(container), first, first + count):
                yield convert(frame)[..., : 3 + alpha]
                made += 1
        if made < count:
            raise ValueError(
                f"{self.name} has changed, and now ends at frame {first + made}. "
                "Queue the prompt again once nothing writes to it."
            )

    def audio(self, start: Seconds, stop: Seconds | None, warn: Warn) -> dict[str, Any] | None:
        """The last track that can be decoded, between two times."""
        if stop is None and self._duration:
            stop = self._start + self._duration
        pieces: list[Any] = []
        rate = 0
        with self._opened() as container:
            tracks = [track for track in container.streams.audio if track.codec_context]
            if not tracks:
                return None
            if self._start:
                video = container.streams.video[0]
                container.seek(int(self._start / video.time_base), stream=video)
            resampler = av.AudioResampler(format="fltp")
            try:
                for coded in container.decode(tracks[-1]):
                    if stop is not None and (coded.time or 0) > stop:
                        break
                    for frame in resampler.resample(coded):
                        rate = frame.sample_rate
                        early = 0 if pieces else max(int((start - _time(frame, 0)) * rate), 0)
                        if early < frame.samples:
                            pieces.append(frame.to_ndarray()[:, early:])
            except (av.FFmpegError, ValueError) as error:
                warn(f"{self.name} has damaged sound, which is kept up to the damage: {error}")
        if not pieces:
            return None
        waveform = torch.from_numpy(np.concatenate(pieces, axis=1))
        length = None if stop is None else int((stop - start) * rate + 1e-6)
        return {"waveform": waveform[None, :, :length], "sample_rate": rate}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        source = self._source
        # A buffer's position is shared with whoever else reads it.
        own = io.BytesIO(source.getvalue()) if isinstance(source, io.BytesIO) else source
        try:
            with av.open(own, "r", **_ANY_METADATA) as container:
                if not container.streams.video:
                    raise ValueError(f"{self.name} has no picture. Choose a video file.")
                if container.streams.video[0].codec_context is None:
                    raise ValueError(
                        f"{self.name} has a codec that PyAV cannot decode. Export it as H.264."
                    )
                yield container
        except av.FFmpegError as error:
            cause = "it is cut short, damaged or not a video"
            cause = str(error.strerror) if isinstance(error, OSError) else cause
            raise ValueError(f"{self.name} cannot be read: {cause}. {_AGAIN}") from error

    def _decoded(self, container: Any) -> Iterator[av.VideoFrame]:
        stream = container.streams.video[0]
        stream.thread_type = self._threads
        first = int(self._start / stream.time_base)
        stop = (
            int((self._start + self._duration) / stream.time_base) if self._duration else math.inf
        )
        if first:
            container.seek(first, stream=stream)
        reached, is_torn = 0.0, False
        for packet in container.demux():
            if packet.size:
                is_torn = packet.is_corrupt
                end = ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base
                reached = max(reached, float(end))
            if packet.stream.index != stream.index:
                continue
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                frames, self._is_damaged = [], True
            for frame in frames:
                if frame.pts is not None and frame.pts >= stop:
                    return
                if frame.pts is None or frame.pts >= first:
                    yield frame
        length = (container.duration or 0) / av.time_base
        if 0 < reached < length - _SLACK - 1 / (stream.average_rate or 1):
            self._cut = f"its data ends at {reached:.2f} of {length:.2f} s"
        elif is_torn:
            self._cut = f"its data ends in the middle of a packet, at {reached:.2f} s"


def _time(frame: Any, otherwise: Seconds) -> Seconds:
    return otherwise if frame.pts is None else frame.pts * frame.time_base


def _has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.name == "pal8" or any(part.is_alpha for part in frame.format.components)


def _form(frame: av.VideoFrame) -> tuple[int, int, bool]:
    is_on_its_side = frame.rotation // 90 % 2
    height, width = (frame.width, frame.height) if is_on_its_side else (frame.height, frame.width)
    return height, width, _has_alpha(frame)


class _Converter:
    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._widener: Any = None

    def __call__(self, frame: av.VideoFrame) -> Tensor:
        if frame.format.name in _BYTE_FORMATS:
            values = self._values(frame, "rgba" if _has_alpha(frame) else "rgb24") / 255
        else:
            wide = self._widened(frame) if frame.width % _ALIGNMENT else frame
            values = self._values(wide, "gbrapf32le" if _has_alpha(frame) else "gbrpf32le")
        values = values[: frame.height, : frame.width]
        return (values.rot90(frame.rotation // 90) if frame.rotation else values).contiguous()

    def _values(self, frame: av.VideoFrame, pixel_format: str) -> Tensor:
        values = self._reformatter.reformat(frame, format=pixel_format).to_ndarray()
        return torch.from_numpy(np.ascontiguousarray(values))

    def _widened(self, frame: av.VideoFrame) -> av.VideoFrame:
        """With its last row and column repeated, so that the edge's chroma stays its own."""
        if self._widener is None:
            right, bottom = -frame.width % _ALIGNMENT, -frame.height % _ALIGNMENT
            if right > frame.width or bottom > frame.height:  # which ComfyUI cannot read either
                raise ValueError(
                    f"The video is {frame.width}x{frame.height}, which FFmpeg cannot convert. "
                    f"Use one with sides of at least {_ALIGNMENT // 2}."
                )
            graph = self._widener = av.filter.Graph()
            graph.link_nodes(
                graph.add_buffer(None, frame.width, frame.height, frame.format, None, Fraction(1)),
                graph.add("pad", f"w={frame.width + right}:h={frame.height + bottom}"),
                graph.add("fillborders", f"right={right}:bottom={bottom}:mode=smear"),
                graph.add("buffersink"),
            ).configure()
        self._widener.push(frame)
        return self._widener.pull()
