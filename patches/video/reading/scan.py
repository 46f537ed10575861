"""What a video file's packets say of its times and its damage, before any is decoded."""

import math
from dataclasses import dataclass, field
from typing import Any

import av
import comfy.model_management as management

from .container import Streams

# Seconds by which a whole file's data may end before the length in its header.
_SLACK = 0.25
# More bytes than Matroska's own headers take between two packets.
_HOLE = 256


@dataclass
class Scan:
    """Times are those of the picture's packets, in ticks of its time base, in the file's order."""

    times: list[int] = field(default_factory=list)
    keyframes: list[int] = field(default_factory=list)
    #: Empty packets, by which Theora shows a frame again.
    repeats: list[int] = field(default_factory=list)
    #: Packets that are torn, or that come just before lost data.
    flaws: list[int] = field(default_factory=list)
    durations: dict[int, int] = field(default_factory=dict)
    has_untimed: bool = False
    sound_end: float = 0
    #: How the file is cut short, if it is.
    cut: str = ""


def scan(streams: Streams) -> Scan:
    found, holes = Scan(), _Holes()
    is_matroska = "matroska" in streams.container.format.name
    reached, is_torn, left = 0.0, False, streams.video.frames or math.inf
    for packet in streams.packets():
        management.throw_exception_if_processing_interrupted()
        end = float(((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
        reached, is_torn = max(reached, end), packet.is_corrupt
        if is_matroska and holes.precede(packet) and found.times:
            found.flaws.append(found.times[-1])
        if packet.stream is streams.audio:
            found.sound_end = max(found.sound_end, end)
        elif packet.stream is streams.video:
            left -= 1
            _note(found, packet)
    # A broadcast's length is not recorded: FFmpeg works it out from a clock that may jump.
    length = 0 if streams.may_jump else (streams.container.duration or 0) / av.time_base
    # An index that lists no more frames outweighs the length.
    is_listed = left == 0 and not is_torn
    if not is_listed and 0 < reached < length - _SLACK - 1 / (streams.video.average_rate or 1):
        found.cut = f"its data ends at {reached:.2f} of {length:.2f} s"
    elif is_torn or streams.broke_off:
        found.cut = f"its data ends in the middle of a packet, at {reached:.2f} s"
    return found


def _note(found: Scan, packet: Any) -> None:
    if packet.is_discard:  # an edit list leaves it out
        return
    if (time := packet.pts) is None:
        found.has_untimed = True
        return
    (found.times if packet.size else found.repeats).append(time)
    found.durations[time] = packet.duration or 0
    if packet.is_keyframe and packet.size:
        found.keyframes.append(time)
    if packet.is_corrupt:
        found.flaws.append(time)


class _Holes:
    """Finds bytes that belong to no packet. Matroska's demuxer skips damage without an error."""

    def __init__(self) -> None:
        self._start, self._end = -1, 0

    def precede(self, packet: Any) -> bool:
        is_hole = False
        if packet.pos not in (None, self._start):  # the packets of a laced block share a place
            is_hole = self._start >= 0 and packet.pos - self._end > _HOLE
            self._start = self._end = packet.pos
        self._end += packet.size + sum(extra.data_size for extra in packet.iter_sidedata())
        return is_hole
