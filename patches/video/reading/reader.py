"""Any span of a video file, frame by frame at a constant rate, as a player shows it.

The rate comes from the timestamps of the whole file, so spans and trims are parts of one whole.
"""

import bisect
import itertools
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import av
import comfy.model_management as management
from torch import Tensor

from ..sound import Warn
from .container import AGAIN, Media
from .picture import Converter, Form, Orientation
from .scan import scan
from .timeline import ROUNDING, timeline
from .track import Window, read_sound

_HDR_CURVES = {16: "PQ", 18: "HLG"}  # code points of ITU-T H.273
# A codec reorders at most this many frames. AVI gives them the times of their packets' order.
_REORDERED = 16
# A frame that stays for this many seconds, and for several slots, is a still.
_STILL = 0.25


@dataclass(frozen=True)
class Span:
    """The slots `first` to `stop` of the file's timeline, and how to make them."""

    first: int
    stop: int
    form: Form
    #: The time of the keyframe to decode from. None is the file's start.
    keyframe: int | None
    #: How many slots each frame fills, in the order in which they are decoded.
    repeats: list[int]


@dataclass
class _Decoded:
    times: list[int] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)
    flaws: list[int] = field(default_factory=list)
    orientation: Orientation = field(default_factory=Orientation)


class VideoFile:
    """`start` and `duration` are Trim Video's, in seconds. A duration of 0 is all the rest."""

    def __init__(self, media: Media, start: float, duration: float) -> None:
        self._media, self.name, self._is_threaded = media, media.name, True
        with media.opened() as streams:
            video, container = streams.video, streams.container
            self._scan, self._tick = scan(streams), Fraction(video.time_base)
            claimed = [video.average_rate, video.guessed_rate, video.base_rate]
            self._step = max(round(1 / (video.guessed_rate or 25) / self._tick), 1)
            self.pixel_aspect = Fraction(video.sample_aspect_ratio or 1)
            self._curve = _HDR_CURVES.get(video.codec_context.color_trc)
            # A player's clock starts here. Only a broadcast's may wrap, and so start below 0.
            zero = (container.start_time or 0) / av.time_base
            zero = zero if streams.may_jump else max(zero, 0)
        head = self._decode(None, most=2 * _REORDERED)
        if not head.times:
            raise ValueError(
                f"{self.name} has no frame that can be read: it is cut short or empty. {AGAIN}"
            )
        self.orientation, self._times = head.orientation, self._frame_times(sorted(head.times))
        self._origin = self._times[0] * self._tick
        seconds = [float(time * self._tick) for time in self._times]
        self._timeline = timeline(seconds, [rate and Fraction(rate) for rate in claimed])
        self.rate = self._timeline.rate
        self._length = self._slots_in_all()

        self._start = start
        opening = zero + start - self._origin
        self._closing = opening + duration if duration else math.inf
        first, stop = (
            math.ceil(min(max(time - ROUNDING, 0) * self.rate, self._length))
            for time in (opening, self._closing)
        )
        self._trim = range(first, stop)

    def survey(self, first: int, count: int, warn: Warn) -> Span:
        """Decodes the span, since a plan needs its exact length and a packet may give no frame."""
        if not self._trim:
            raise ValueError(
                f"{self.name} has no frame in the part that Trim Video chose, from "
                f"{self._start:g} s on. Change its start_time or duration."
            )
        wanted = self._trim[first : first + count if count else None]
        if not wanted:
            raise ValueError(
                f"start_frame is {first}, but the video has only {len(self._trim)} frames. "
                "Lower it."
            )
        slots = self._timeline.slots
        opening, last = (self._times[bisect.bisect(slots, wanted[i]) - 1] for i in (0, -1))
        since = max((time for time in self._scan.keyframes if time <= opening), default=None)
        keyframe = None if self._scan.has_untimed or opening == self._times[0] else since
        decoded = self._decode(keyframe, last)
        if keyframe is not None and min(decoded.times, default=math.inf) > opening:
            keyframe, decoded = None, self._decode(None, last)  # it was no place to start from

        edges = [min(max(edge, wanted.start), wanted.stop) for edge in self._edges(decoded.times)]
        repeats = [stop - start for start, stop in itertools.pairwise(edges)]
        forms = list(itertools.compress(decoded.forms, repeats))
        if not forms:
            raise ValueError(f"{self.name} is cut short or damaged before frame {first}. {AGAIN}")
        span = Span(wanted.start, edges[-1], forms[0], keyframe, repeats)
        # Damage spreads until the next keyframe. Errors before the first one are no damage.
        if opening == self._times[0]:
            since = min([opening, *self._scan.keyframes[:1]])
        since = opening if since is None else since
        flaws = [time for time in decoded.flaws + self._scan.flaws if since <= time <= last]
        self._announce(span, forms, flaws, span.stop < wanted.stop, warn)
        return span

    def frames(self, span: Span, alpha: bool) -> Generator[Tensor, None, None]:
        """Upright float32 `[H, W, 3]`, or 4 with `alpha`."""
        convert, left = Converter(span.form, self.orientation, alpha), span.stop - span.first
        with closing(self._decoded(span.keyframe, [])) as decoded:
            for repeats, (_, frame) in zip(span.repeats, decoded, strict=False):
                if repeats:
                    yield from itertools.repeat(convert(frame), repeats)
                if not (left := left - repeats):
                    return
        raise ValueError(
            f"{self.name} has changed, and now ends at frame {span.stop - left}. "
            "Queue the prompt again once nothing writes to it."
        )

    def audio(self, span: Span, warn: Warn) -> dict[str, Any] | None:
        """The span's sound. The file's last frame also has any sound that follows it."""
        start, stop = span.first / self.rate, span.stop / self.rate
        limit = max(stop, self._closing) if span.stop == self._length else stop
        window = Window(self._origin, start, stop, limit, 1 / self.rate)
        with self._media.opened() as streams:
            return read_sound(streams, window, self.name, warn)

    def _announce(
        self, span: Span, forms: list[Form], flaws: list[int], ends_early: bool, warn: Warn
    ) -> None:
        name, cut = self.name, self._scan.cut
        if self._curve:
            warn(
                f"{name} is HDR ({self._curve}). Its values are read as they are, so the result "
                "will look washed out. Convert it to SDR first."
            )
        if cut and (ends_early or span.stop == self._length):
            warn(f"{name} is cut short: {cut}. The frames before that are used.")
            flaws = [time for time in flaws if time not in self._scan.times[-2:]]
        if flaws:
            seconds = max(float(min(flaws) * self._tick - self._origin), 0)
            warn(
                f"{name} is damaged at {seconds:.2f} s. Frames from there on may be spoiled, and "
                "one that cannot be decoded is replaced by the one before it."
            )
        if len({form[:2] for form in forms}) > 1:
            warn(f"{name} changes its size. All frames were scaled to the size of the first.")
        if dropped := sum(span.first <= slot < span.stop for slot in self._timeline.dropped):
            warn(
                f"{name} has bursts of frames that {float(self.rate):.5g} a second cannot hold, "
                f"so {dropped} of them are left out."
            )

    def _frame_times(self, head: list[int]) -> list[int]:
        """The packets' times, if the first frames have them. A packet may also be half a frame."""
        times = sorted(time for time in self._scan.times if time >= head[0])
        if self._scan.has_untimed or times[:_REORDERED] != head[:_REORDERED]:
            times = self._decode(None).times
        return sorted(times + [time for time in self._scan.repeats if time > head[0]])

    def _slots_in_all(self) -> int:
        """The last frame stays for its own duration. Among stills, it also waits for the sound."""
        times, slots, durations = self._times, self._timeline.slots, self._scan.durations
        if len(times) == 1:
            return 1
        stays = durations.get(times[-1], 0)
        if stays == durations.get(times[-2]):  # then it may be only what a header claims
            stays = min(stays, times[-1] - times[-2])
        if slots[-1] + 1 == len(times) and stays * self._tick < _STILL:
            return len(times)  # a constant rate, whose last frame a muxer may have stretched
        end = float((times[-1] + stays) * self._tick)
        longest = max(following - slot for slot, following in itertools.pairwise(slots))
        if longest > max(_STILL * self.rate, 1) and self._scan.sound_end > end + _STILL:
            end = self._scan.sound_end
        return max(round((end - self._origin) * self.rate), slots[-1] + 1)

    def _edges(self, decoded: list[int]) -> list[int]:
        """The slot from which each decoded frame is shown, and the slot after the last frame's."""
        times, slots, edges, index = self._times, self._timeline.slots, [], -1
        for time in sorted(decoded):
            is_next = times[index + 1 : index + 2] == [time]  # which tells equal times apart
            index = index + 1 if is_next else max(bisect.bisect_left(times, time), index)
            index = min(index, len(times) - 1)
            edges.append(slots[index])
        is_whole = set(times[index + 1 :]) <= set(self._scan.repeats)
        return [0, *edges[1:], self._length if is_whole else slots[index] + 1]

    def _decode(self, keyframe: int | None, last: float = math.inf, most: int = 0) -> _Decoded:
        """Notes the frames up to a little after the time `last`, or the first `most` of them."""
        found, beyond = _Decoded(), 0
        with closing(self._decoded(keyframe, found.flaws)) as decoded:
            for time, frame in itertools.islice(decoded, most or None):
                management.throw_exception_if_processing_interrupted()
                if not found.times:
                    found.orientation = Orientation.of(frame)
                found.times.append(time)
                found.forms.append(Form.of(frame))
                if (beyond := beyond + (time > last)) > _REORDERED:
                    break
        if self._is_threaded and (found.flaws or self._scan.flaws or self._scan.cut):
            # With threads, an error comes late and costs the frames around it.
            self._is_threaded = False
            return self._decode(keyframe, last, most)
        return found

    def _decoded(
        self, keyframe: int | None, flaws: list[int]
    ) -> Generator[tuple[int, av.VideoFrame], None, None]:
        """Each frame and its time. The times of damaged packets and frames go to `flaws`."""
        with self._media.opened() as streams:
            video, decoder, time = streams.video, streams.video_decoder(), -self._step
            decoder.thread_type, decoder.thread_count = "AUTO", 0 if self._is_threaded else 1
            if keyframe is not None and not streams.may_jump:
                streams.container.seek(keyframe, stream=video)
            own = (packet for packet in streams.packets() if packet.stream is video and packet.size)
            wanted = itertools.dropwhile(lambda packet: keyframe not in (None, packet.pts), own)
            for packet in itertools.chain(wanted, [None]):
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:
                    frames = []
                    flaws.append(time if packet is None or packet.pts is None else packet.pts)
                for frame in frames:
                    time = time + self._step if frame.pts is None else frame.pts
                    if frame.is_corrupt:
                        flaws.append(time)
                    yield time, frame
