"""An AUDIO input into a video's sound track. Whatever is wrong with it never costs the picture."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import torch

Warn = Callable[[str], None]

_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1"}
_MOST_CHANNELS = 64
_RATES = range(1000, 768_001)
#: Silence and full scale of the integer types that PCM uses.
_PCM = {
    torch.uint8: (2**7, 2**7),
    torch.int8: (0, 2**7),
    torch.uint16: (2**15, 2**15),
    torch.int16: (0, 2**15),
    torch.int32: (0, 2**31),
}
_HEADROOM = 2.0  # sound often overshoots 1 a little, which the AAC encoder evens out by itself
_TRACK_RATE = 48000  # AAC takes only some rates; PyAV resamples all to this one
_PACKET = 1024  # samples


@dataclass(frozen=True)
class Sound:
    waveform: torch.Tensor  #: [channels, samples], finite float32 on the CPU
    rate: int

    def after(self, seconds: Fraction) -> "Sound":
        return Sound(self.waveform[:, round(seconds * self.rate) :], self.rate)


def sounds_for(audio: Any, clips: int, warn: Warn) -> list[Sound | None]:
    """Each clip's sound: repaired where that can be done, and left out where not."""
    if audio is None:
        return [None] * clips
    repairs: list[str] = []
    try:
        tracks = _tracks(torch.as_tensor(audio["waveform"]).detach(), repairs.append)
        rate = _rate(audio["sample_rate"])
        sounds: list[Sound | None] = [
            Sound(_repaired(track, repairs.append), rate) for track in tracks[:clips]
        ]
    # A lazy mapping, such as VideoHelperSuite's, runs its own code when read and raises anything.
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else brief(error)
        warn(f"The video has no sound, because the audio could not be used: {cause}")
        return [None] * clips

    for repair in repairs:
        warn(repair)
    if len(tracks) == 1:
        return sounds * clips
    if len(tracks) != clips:
        outcome = "later tracks are left out" if len(tracks) > clips else "later clips are mute"
        warn(f"The audio has {len(tracks)} tracks for {clips} clip(s), so the {outcome}.")
    return sounds + [None] * (clips - len(sounds))


def brief(error: Exception) -> str:
    """The cause in words, without an error number or a whole FFmpeg log."""
    return str(getattr(error, "strerror", None) or error)[:300] or type(error).__name__


def _rate(value: Any) -> int:
    if not _RATES[0] <= float(value) <= _RATES[-1]:
        raise ValueError(f"its sample rate is {value}, outside {_RATES[0]} to {_RATES[-1]} Hz")
    return round(float(value))


def _tracks(waveform: torch.Tensor, warn: Warn) -> torch.Tensor:
    """As [tracks, channels, samples]."""
    shape = tuple(waveform.shape)
    if not shape or not waveform.numel():
        raise ValueError(f"it is empty, with the shape {shape}")
    tracks = waveform[None, None].flatten(0, -3)
    if tracks.shape[1] > _MOST_CHANNELS >= tracks.shape[2]:
        tracks = tracks.mT
    if tracks.shape[1] > _MOST_CHANNELS:
        raise ValueError(f"its shape {shape} is not [tracks, channels, samples]")
    if tracks.shape != shape:
        warn(
            f"The audio has the shape {shape}, and was read as {tuple(tracks.shape)}: "
            "[tracks, channels, samples]."
        )
    return tracks


def _repaired(track: torch.Tensor, warn: Warn) -> torch.Tensor:
    """Never in place: other nodes share the input."""
    if track.dtype in _PCM:
        silence, full_scale = _PCM[track.dtype]
        warn(f"The audio's samples are {track.dtype}, and were scaled from its range to -1..1.")
        track = (track.float() - silence) / full_scale
    elif not track.is_floating_point():
        raise ValueError(f"its samples are {track.dtype}, which has no known full scale")
    track = track.to("cpu", torch.float32)

    if flawed := int((~track.isfinite()).sum()):
        warn(f"{flawed} of the audio's samples are NaN or infinite, and were silenced.")
        track = track.nan_to_num(0, 0, 0)
    if loud := int((track.abs() > _HEADROOM).sum()):
        peak = float(track.abs().max())
        # Scaling for a few spikes would silence the rest, and clipping everything would distort it.
        spikes = loud * 100 < track.numel()
        track = track.clamp(-1, 1) if spikes else track / peak
        action = "clipped" if spikes else "turned down"
        warn(f"The audio peaks at {peak:.3g}, where full scale is 1, and was {action}.")
    if len(track) not in _LAYOUTS:
        warn(f"The audio has {len(track)} channels, not 1, 2 or 6, and was mixed down to mono.")
        track = track.mean(0, keepdim=True)
    return track


def _frame(samples: torch.Tensor, rate: int, position: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(
        samples.contiguous().numpy(), format="fltp", layout=_LAYOUTS[len(samples)]
    )
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), position
    return frame


def _silent_packet(channels: int, codec: str) -> bytes:
    if codec == "pcm_s24le":
        return bytes(3 * channels * _PACKET)
    encoder: Any = av.CodecContext.create("aac", "w")
    encoder.sample_rate, encoder.layout, encoder.format = _TRACK_RATE, _LAYOUTS[channels], "fltp"
    silence = _frame(torch.zeros(channels, 3 * _PACKET), _TRACK_RATE, 0)
    return bytes([*encoder.encode(silence), *encoder.encode(None)][-1])


class SoundTrack:
    """A container's AAC or PCM stream, cut or padded with silence to follow the picture."""

    def __init__(self, container: Any, sound: Sound | None, warn: Warn, codec: str) -> None:
        self._stream: Any = None
        self._warn, self._name = warn, codec[:3].upper()
        self._failed = False
        self._read = 0  # samples taken from the sound
        self._next_pts = 0
        if sound is None:
            return
        self._sound, channels = sound, len(sound.waveform)
        try:
            # This also tries the encoder while the file can still do without the stream.
            self._silence = _silent_packet(channels, codec)
            self._stream = container.add_stream(codec, _TRACK_RATE, layout=_LAYOUTS[channels])
        except Exception as error:
            why = f"the {self._name} encoder failed: {brief(error)}"
            warn(f"The video has no sound, because {why}")

    def packets(self, seconds: Fraction, last: bool = False) -> list[av.Packet]:
        """The packets that bring the track up to `seconds`."""
        if self._stream is None:
            return []
        if not self._failed:
            try:
                return self._encode(seconds, last)
            except Exception as error:
                self._failed = True
                self._warn(
                    f"The video is silent from {self._next_pts / _TRACK_RATE:.2f} s, because the "
                    f"{self._name} encoder failed: {brief(error)}"
                )
        # The muxer holds frames back in RAM until their sound comes, so the track must go on.
        packets = []
        while (left := round(seconds * _TRACK_RATE) - self._next_pts) > 0:
            length = min(left, _PACKET) if self._name == "PCM" else _PACKET
            # Made from bytes, a packet of PyAV 17.0.0 points into them without keeping them alive.
            packet = av.Packet(size := len(self._silence) * length // _PACKET)
            packet.update(self._silence[:size])
            packet.stream, packet.time_base = self._stream, Fraction(1, _TRACK_RATE)
            packet.pts = packet.dts = self._next_pts
            packet.duration, packet.is_keyframe = length, True
            packets.append(packet)
            self._next_pts += length
        return packets

    def _encode(self, seconds: Fraction, last: bool) -> list[av.Packet]:
        start, self._read = self._read, round(seconds * self._sound.rate)
        packets = []
        if self._read > start:
            piece = self._sound.waveform[:, start : self._read]
            piece = torch.nn.functional.pad(piece, (0, self._read - start - piece.shape[1]))
            packets += self._stream.encode(_frame(piece, self._sound.rate, start))
        if last:
            packets += self._stream.encode(None)
        if packets:
            self._next_pts = round(packets[-1].pts * packets[-1].time_base * _TRACK_RATE)
            self._next_pts += packets[-1].duration or _PACKET
        return packets
