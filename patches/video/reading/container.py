"""A video file's packets: which streams a player takes, and on what clock."""

import contextlib
import io
import os
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
from av.stream import Disposition
from PIL import Image, ImageSequence

AGAIN = "Copy or export it again."
# Before 19, which has no such option, PyAV refuses a file whose tags are not UTF-8.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_COVERS = Disposition.attached_pic | Disposition.timed_thumbnails
# Steps of a broadcast stream's clock, in seconds, beyond which FFmpeg takes it to have been reset.
_BACK, _AHEAD = Fraction(-1, 10), 10
# FFmpeg's own VP8 and VP9 decoders ignore the alpha that WebM stores beside each frame.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class Media:
    """A file or a buffer, which each reader opens for itself."""

    def __init__(self, source: str | io.BytesIO) -> None:
        self.name = "The video" if isinstance(source, io.BytesIO) else os.path.basename(source)
        self._source = source.getvalue() if isinstance(source, io.BytesIO) else source
        with self.opened() as streams:
            first = streams.container.streams.video[0].codec_context
            #: What ComfyUI's `get_dimensions` gives for the file as it is.
            self.stored_size = (first.width, first.height) if first else None
            kind = streams.container.format.name
            if kind == "webp_anim" or (kind == "webp_pipe" and not first.width):
                self._source = self._from_webp()

    @contextlib.contextmanager
    def opened(self) -> Iterator["Streams"]:
        with self._naming_the_cause(), av.open(self._own(), "r", **_ANY_METADATA) as container:
            yield Streams(container, self.name)

    def _own(self) -> Any:
        return io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source

    @contextlib.contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            cause = isinstance(error, OSError) and error.strerror
            cause = cause or "it is cut short, damaged or not a video"
            raise ValueError(f"{self.name} cannot be read: {cause}. {AGAIN}") from error

    def _from_webp(self) -> bytes:
        """A lossless movie of an animated WebP, as Pillow decodes it.

        The FFmpeg of PyAV 18 cannot decode one, and that of 19.2 gives alpha to an opaque one.
        """
        movie, time, tick = io.BytesIO(), 0, Fraction(1, 1000)
        with Image.open(self._own()) as image, av.open(movie, "w", format="mov") as container:
            stream: Any = container.add_stream("png", options={"compression_level": "1"})
            encoder, stream.time_base = stream.codec_context, tick
            encoder.width, encoder.height = image.size
            encoder.pix_fmt = "rgba" if image.mode == "RGBA" else "rgb24"
            encoder.time_base, encoder.thread_count = tick, 1
            for picture in ImageSequence.Iterator(image):
                frame = av.VideoFrame.from_bytes(picture.convert("RGBA").tobytes(), *image.size)
                frame.pts, frame.time_base = time, tick
                (packet,) = stream.encode(frame)
                # Browsers show a frame of 10 ms or less for 100.
                packet.duration = delay if (delay := picture.info["duration"]) > 10 else 100
                time += packet.duration
                container.mux(packet)
        return movie.getvalue()


class Streams:
    """An open file, with the picture and the sound track that a player would choose."""

    def __init__(self, container: Any, name: str) -> None:
        pictures = [each for each in container.streams.video if not each.disposition & _COVERS]
        if not pictures:
            cover = ", only cover art" if container.streams.video else ""
            raise ValueError(f"{name} has no picture{cover}. Choose a video file.")
        self.container, self.video = container, _default(pictures)
        if self.video is None:
            raise ValueError(f"{name} has a codec that PyAV cannot decode. Export it as H.264.")
        self.audio = _default(container.streams.audio)
        #: Whether the file's clock may be reset, as in MPEG-TS. Such a file cannot be sought in.
        self.may_jump = bool(container.format.flags & av.format.Flags.ts_discont.value)
        #: Whether `packets` ended at data that could not be read.
        self.broke_off = False

    def video_decoder(self) -> Any:
        own = self.video.codec_context
        tags = {key.lower(): value for key, value in self.video.metadata.items()}
        if tags.get("alpha_mode") != "1" or own.name not in _ALPHA_DECODERS:
            return own
        decoder: Any = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")
        decoder.color_trc, decoder.color_primaries = own.color_trc, own.color_primaries
        return decoder

    def packets(self) -> Iterator[Any]:
        """Every stream's packets. The picture's and the sound's are on a clock without resets."""
        clock = _Clock()
        try:
            for packet in self.container.demux():
                if packet.dts is None and not packet.size:  # PyAV's mark of the end
                    return
                if self.may_jump and packet.stream in (self.video, self.audio):
                    clock.restamp(packet)
                yield packet
        except av.InvalidDataError:
            self.broke_off = True


def _default(streams: Any) -> Any:
    """Of the streams with a decoder, the first that is marked as default, or else the first."""
    usable = [stream for stream in streams if stream.codec_context]
    return min(usable, key=lambda each: not each.disposition & Disposition.default, default=None)


class _Clock:
    """Joins the parts of a file whose clock is reset, shifting all streams of a part alike."""

    def __init__(self) -> None:
        self._newest = Fraction(0)
        self._shifts: dict[int, Fraction] = {}
        self._ends: dict[int, Fraction] = {}

    def restamp(self, packet: Any) -> None:
        if packet.dts is None:
            return
        index, unit = packet.stream.index, packet.time_base
        time, shift = packet.dts * unit, self._shifts.get(index, self._newest)
        step = time + shift - self._ends.get(index, time + shift)
        if not _BACK - (packet.duration or 0) * unit <= step <= _AHEAD:
            if shift != self._newest:  # the other stream has met this reset already
                shift = self._newest
            elif step < 0 or time + shift - max(self._ends.values()) > _AHEAD:
                shift = self._newest = shift - step
        self._shifts[index] = shift
        self._ends[index] = time + shift + (packet.duration or 0) * unit
        packet.dts += round(shift / unit)
        if packet.pts is not None:
            packet.pts += round(shift / unit)
