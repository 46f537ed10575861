"""A video file's sound, placed by its timestamps beside the picture."""

import itertools
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import comfy.model_management as management
import numpy as np
import torch

from ..sound import Warn
from .container import Streams

# A timestamp is heeded once this many in a row disagree with the samples counted. Fewer are jitter.
_AGREEING = 8
# Seconds by which they must disagree, unless half a frame is less.
_TOLERANCE = Fraction(1, 50)


class Window(NamedTuple):
    """A part of the file. `start`, `stop` and `limit` are seconds after `origin`."""

    #: The time of the file's first frame.
    origin: Fraction
    start: Fraction
    stop: Fraction
    #: Sound that runs on after `stop` is kept up to here.
    limit: Fraction | float
    frame: Fraction


class _Piece(NamedTuple):
    samples: np.ndarray  #: [channels, samples]
    rate: int
    time: Fraction | None


def read_sound(streams: Streams, window: Window, name: str, warn: Warn) -> dict[str, Any] | None:
    """An AUDIO that fills the window, with silence wherever the file has no sound.

    The track is decoded from its start, so a sample has the same value and place in any window.
    """
    flaws: list[Fraction] = []
    pieces = _pieces(streams, flaws) if streams.audio else iter(())
    if (first := next(pieces, None)) is None:
        if streams.container.streams.audio:
            warn(f"{name} has sound that PyAV cannot decode, so it is read as mute.")
        return None
    start, stop = int(window.start * first.rate), int(window.stop * first.rate)
    limit, kept = window.limit * first.rate, []
    for place, samples in _placed(itertools.chain([first], pieces), window):
        if place > stop or place >= limit:
            break
        if (end := place + samples.shape[1]) > start:
            kept.append((max(place - start, 0), samples[:, max(start - place, 0) :]))
            stop = max(stop, int(min(end, limit)))
    waveform = np.zeros((len(first.samples), stop - start), np.float32)
    for place, samples in kept:
        waveform[:, place : place + samples.shape[1]] = samples[:, : stop - start - place]
    times = (flaw - window.origin for flaw in flaws)
    if (at := next((t for t in times if window.start <= t < window.stop), None)) is not None:
        warn(f"{name} has damaged sound at {float(at):.2f} s. What cannot be decoded is silent.")
    return {"waveform": torch.from_numpy(waveform)[None], "sample_rate": first.rate}


def _placed(pieces: Iterator[_Piece], window: Window) -> Iterator[tuple[int, np.ndarray]]:
    """Each piece's first sample, counted from the origin. Pieces abut unless they drift too far."""
    tolerance, count, shift = float(min(_TOLERANCE, window.frame / 2)), 0, None
    # Each piece, how many samples precede it, and how many more its timestamp asks for.
    ahead: deque[tuple[_Piece, int, int | None]] = deque()
    while True:
        for piece in itertools.islice(pieces, _AGREEING - len(ahead)):
            place = None if piece.time is None else round((piece.time - window.origin) * piece.rate)
            ahead.append((piece, count, None if place is None else place - count))
            count += piece.samples.shape[1]
        if not ahead:
            return
        asked = [each for _, _, each in ahead if each is not None]
        piece, before, own = ahead.popleft()
        # At the end of the track, too few timestamps are left to agree.
        slack = (tolerance if len(asked) == _AGREEING else 2 * _TOLERANCE) * piece.rate
        if shift is None:
            shift = own or 0
        elif own is not None and min(asked) > shift + slack:
            shift = min(asked)
        elif own is not None and max(asked) < shift - slack:
            shift = max(asked)
        yield before + shift, piece.samples


def _pieces(streams: Streams, flaws: list[Fraction]) -> Iterator[_Piece]:
    """The sound in the rate and layout that it starts with."""
    target = None
    for (_, layout, rate), frames in itertools.groupby(_decoded(streams, flaws), _format):
        target = target or (layout, rate)
        resampler: Any = av.AudioResampler("flt", *target)
        for coded in itertools.chain(frames, [None]):
            for frame in filter(None, resampler.resample(coded)):
                time = None if frame.pts is None else frame.pts * frame.time_base
                yield _Piece(frame.to_ndarray().reshape(frame.samples, -1).T, target[1], time)


def _format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _decoded(streams: Streams, flaws: list[Fraction]) -> Iterator[av.AudioFrame]:
    track, has_begun = streams.audio, False
    own = (packet for packet in streams.packets() if packet.stream is track and packet.size)
    for packet in itertools.chain(own, [None]):
        management.throw_exception_if_processing_interrupted()
        try:
            frames, is_flawed = track.codec_context.decode(packet), packet and packet.is_corrupt
        except av.FFmpegError:
            frames, is_flawed = [], True
        # A recording of a stream may well begin in the middle of a packet.
        if is_flawed and has_begun and packet and packet.pts is not None:
            flaws.append(packet.pts * track.time_base)
        for frame in frames:
            frame.time_base, has_begun = track.time_base, True
            yield frame
