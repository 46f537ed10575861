"""A video's sound: in step with the picture, and never at its cost."""

import math
import re
from collections import UserDict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import av
import numpy as np
import pytest
import torch
from comfy_api.latest import InputImpl
from halo_support import synthetic_clip
from halo_support.video import read_frames, write

from comfy_halo.patches.video import sound as sound_module
from comfy_halo.patches.video.formats import FILE_CODECS, VideoSettings
from comfy_halo.patches.video.sound import Sound, sounds_for
from comfy_halo.patches.video.writer import VideoWriter

SETTINGS = VideoSettings(16, "h264", 100, {})
TONE = 0.5 * (torch.arange(4000) * (2 * math.pi / 40)).sin()
STEREO = TONE.expand(1, 2, -1)
SPIKE = torch.tensor([100])


@pytest.mark.parametrize(
    ("channels", "rate", "seconds"), [(1, 22051, 1), (2, 44100, 5), (6, 48000, 2)]
)
@pytest.mark.parametrize("codec", ["h264", "prores_422_hq", "ffv1"])
def test_sound_is_in_step_and_as_long_as_the_clip(
    tmp_path: Path, codec: str, channels: int, rate: int, seconds: int
) -> None:
    time = torch.arange(rate * seconds) / rate
    beep = 0.5 * (2 * math.pi * 440 * time).sin() * (time >= 0.5)
    sound = Sound(beep.expand(channels, -1), rate)
    write(tmp_path / "a.mp4", synthetic_clip(32, 32, 32), replace(SETTINGS, codec=codec), sound)

    with av.open(str(tmp_path / "a.mp4")) as container:
        resample = av.AudioResampler("fltp").resample
        frames = [frame for coded in container.decode(audio=0) for frame in resample(coded)]
    heard = np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
    times = frames[0].time + np.arange(heard.shape[1]) / frames[0].sample_rate
    loud = times[np.abs(heard[0]) > 0.25]
    assert len(heard) == channels
    assert (loud[0], loud[-1]) == pytest.approx((0.5, min(seconds, 2)), abs=0.005)
    assert times[-1] == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("codec", FILE_CODECS)
def test_a_slide_show_with_sound_is_playable(tmp_path: Path, codec: str) -> None:
    clip, silence = synthetic_clip(2, 64, 64), Sound(torch.zeros(1, 1), 48000)
    write(tmp_path / "a.mp4", clip, VideoSettings(0.01, codec, 100, {}), silence)

    with av.open(str(tmp_path / "a.mp4")) as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 100])


def audio(waveform: Any, rate: Any = 8000) -> dict[str, Any]:
    return {"waveform": waveform, "sample_rate": rate}


class Lazy(UserDict):
    """Like VideoHelperSuite's audio, which runs FFmpeg at the first use of any kind."""

    def __init__(self, load: Callable[[], dict[str, Any]]) -> None:
        self.load = load

    @property
    def data(self) -> dict[str, Any]:
        return self.load()


def no_stream() -> dict[str, Any]:
    raise Exception("failed to extract audio")


USABLE = {
    "lazy": (Lazy(lambda: audio(STEREO)), STEREO[0], None),
    "overshoot": (audio(STEREO * 2.2), STEREO[0] * 2.2, None),
    "fp16": (audio(STEREO.half(), 8000.0), STEREO[0], None),
    "numpy": (audio(STEREO.double().numpy(), torch.tensor(8000)), STEREO[0], None),
    "nan": (audio(STEREO.index_fill(2, SPIKE, math.nan)), STEREO[0], "2 of .* NaN"),
    "inf": (audio(STEREO.index_fill(2, SPIKE, -math.inf)), STEREO[0], "infinite"),
    "spike": (audio(STEREO.index_fill(2, SPIKE, 1e30)), STEREO[0].index_fill(1, SPIKE, 1), "clip"),
    "loud": (audio(STEREO * 32768), STEREO[0] * 2, "turned down"),
    "int16": (audio((STEREO * 2**15).short()), STEREO[0], "int16"),
    "int32": (audio((STEREO * 2**31).int()), STEREO[0], "int32"),
    "uint8": (audio((STEREO * 128 + 128).byte()), STEREO[0], "uint8"),
    "3 channels": (audio(TONE.expand(1, 3, -1)), TONE[None], "3 channels"),
    "16 channels": (audio(TONE.expand(1, 16, -1)), TONE[None], "16 channels"),
    "rank 1": (audio(TONE), TONE[None], "shape"),
    "rank 2": (audio(STEREO[0]), STEREO[0], "shape"),
    "rank 4": (audio(STEREO[None]), STEREO[0], "shape"),
    "channels last": (audio(STEREO.mT), STEREO[0], "shape"),
    "spare track": (audio(torch.cat([STEREO, -STEREO])), STEREO[0], "2 tracks for 1"),
}
UNUSABLE = {
    "failed to extract": Lazy(no_stream),
    "empty": audio(torch.zeros(1, 2, 0)),
    r"empty.*\(0,": audio(torch.zeros(0, 2, 100)),
    "shape": audio(torch.zeros(1, 100, 100)),
    "complex": audio(STEREO.cfloat()),
    "int64": audio(STEREO.long()),
    "rate is 0": audio(STEREO, 0),
    "rate is nan": audio(STEREO, math.nan),
    "rate is 1e": audio(STEREO, 1e20),
    "no 'sample_rate'": {"waveform": STEREO},
    "NoneType": audio(None),
    "function": no_stream,
}


@pytest.mark.parametrize("name", USABLE)
def test_flawed_sound_is_repaired(tmp_path: Path, name: str) -> None:
    given, expected, cause = USABLE[name]
    before, warnings = torch.as_tensor(given["waveform"]).clone(), []
    (sound,) = sounds_for(given, 1, warnings.append)
    write(tmp_path / "a.mp4", torch.zeros(8, 32, 32, 3), SETTINGS, sound, warnings.append)

    torch.testing.assert_close(sound.waveform, expected, atol=0.01, rtol=0)
    torch.testing.assert_close(torch.as_tensor(given["waveform"]), before, equal_nan=True)
    assert [bool(re.search(cause, text)) for text in warnings] == ([True] if cause else [])
    heard = InputImpl.VideoFromFile(str(tmp_path / "a.mp4")).get_components().audio["waveform"]
    # Before PyAV 19, the encoder turns what would clip down to 0.95.
    if name in ("overshoot", "loud") and int(av.__version__.split(".")[0]) < 19:
        expected = expected * 0.95 / expected.max()
    assert (heard[0, :, :24000:6] - expected).abs().mean() < 0.04 * expected.max()


@pytest.mark.parametrize("cause", UNUSABLE)
def test_unusable_sound_is_left_out(cause: str) -> None:
    warnings: list[str] = []
    assert sounds_for(UNUSABLE[cause], 2, warnings.append) == [None, None]
    (warning,) = warnings
    assert re.search(f"no sound.*{cause}", warning)


def test_tracks_go_to_clips_in_order() -> None:
    warnings: list[str] = []
    shared = sounds_for(audio(STEREO), 3, warnings.append)
    assert [torch.equal(sound.waveform, STEREO[0]) for sound in shared] == [True] * 3
    assert not warnings
    _, second, third = sounds_for(audio(torch.cat([STEREO, -STEREO])), 3, warnings.append)
    assert torch.equal(second.waveform, -STEREO[0])
    assert third is None
    assert warnings == ["The audio has 2 tracks for 3 clip(s), so the later clips are mute."]


@pytest.mark.parametrize("good_calls", [0, 1, 17])
def test_an_encoder_failure_costs_only_the_rest_of_the_sound(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, good_calls: int
) -> None:
    frame, calls = sound_module._frame, iter([True] * good_calls)

    def poisoned(samples: torch.Tensor, *arguments: int) -> av.AudioFrame:
        return frame(samples if next(calls, False) else samples * math.nan, *arguments)

    monkeypatch.setattr(sound_module, "_frame", poisoned)  # FFmpeg's AAC encoder refuses NaN
    path, warnings = tmp_path / "a.mp4", []
    writer = VideoWriter(path, SETTINGS, Sound(TONE.repeat(2, 30), 8000), warnings.append)
    writer.write(torch.zeros(160, 32, 32, 3))
    assert len(read_frames(path)) >= 32  # frames still reach the disk
    writer.close()

    parts = InputImpl.VideoFromFile(str(path)).get_components()
    assert len(parts.images) == 160
    (warning,) = warnings
    assert "AAC encoder failed" in warning
    assert (parts.audio is None) == (good_calls == 0)
    if good_calls == 17:
        heard = parts.audio["waveform"][0]
        assert heard.shape[1] == pytest.approx(480000, abs=1024)
        assert heard[:, 36000:40000].abs().max() == pytest.approx(0.5, abs=0.05)
        assert heard[:, 52000:].abs().max() < 1e-4


@pytest.mark.parametrize("codec", ["prores_422_hq", "ffv1"])
def test_a_failure_in_pcm_costs_only_the_rest_of_the_sound(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, codec: str
) -> None:
    frame, calls, warnings = sound_module._frame, iter(range(16)), []
    monkeypatch.setattr(sound_module, "_frame", lambda *given: (next(calls), frame(*given))[1])
    # As in PyAV 17.0.0, where the bytes that a packet is made from are freed before it is written.
    packet = av.Packet
    monkeypatch.setattr(av, "Packet", lambda x: packet(x if type(x) is int else b"\x55" * len(x)))
    settings, sound = replace(SETTINGS, codec=codec), Sound(TONE.repeat(2, 30), 48000)
    write(tmp_path / "a.mp4", torch.zeros(40, 32, 32, 3), settings, sound, warnings.append)

    parts = InputImpl.VideoFromFile(str(tmp_path / "a.mp4")).get_components()
    assert len(parts.images) == 40
    assert len(warnings) == 1 and "silent from 1.00 s" in warnings[0]
    expected = torch.cat([sound.waveform[:, :48000], torch.zeros(2, 72000)], 1)
    torch.testing.assert_close(parts.audio["waveform"][0], expected, rtol=0, atol=1e-6)
