"""A file's frames and sound are where a player has them, in the whole, in a span and in a trim."""

import functools
import random
import types
from fractions import Fraction

import av
import comfy.sd
import folder_paths
import numpy as np
import pytest
import torch
from comfy_api.latest import InputImpl
from halo_support.video import ffmpeg, footage_from, shown

from comfy_halo.nodes import HaloDecodeToVideo, HaloEncodeFromVideo
from comfy_halo.patches.video.reading.timeline import timeline

# Each frame's brightness tells its number. The right half flashes, with a beep, at 1.6 and 3.2 s.
FLASH = "between(mod({},1.6),0,0.19)*gt({},1)".format
PICTURE = (
    "-f lavfi -i color=s=32x32:r=30:d=4,format=yuv420p,geq=cb=128:cr=128:"
    f"lum='if(lt(X,16),20+N*1.7,16+219*{FLASH('T+0.001', 'T')})'"
)
SOUND = f"-f lavfi -i aevalsrc='sin(6000*t)*{FLASH('t', 't')}/2':s=48000:d=4"
BOTH = f"{PICTURE} {SOUND}"
H264 = "-c:v libx264 -qp 1 -g 20 -vsync passthrough"
STILLS = "-vf select='lt(t,0.5)+between(t,1.5,1.9)+gte(t,3)+not(mod(n,30))'"
FILES = {
    "constant.mp4": f"{BOTH} {H264}",
    "constant.webm": f"{BOTH} -c:v libvpx -auto-alt-ref 1 -b:v 1M -g 20 -c:a libvorbis",
    "constant.avi": f"{BOTH} {H264} -c:a pcm_s16le",
    "constant.ts": f"{BOTH} {H264} -output_ts_offset 100",
    "clock wraps.ts": f"{BOTH} {H264} -output_ts_offset 95440",
    "constant.mpg": f"{BOTH} -c:v mpeg2video -q:v 1 -bf 2",
    "constant.flv": f"{BOTH} {H264} -c:a aac",
    "theora.ogv": f"{BOTH} {STILLS},fps=30 -q:v 10",
    "screen.mkv": f"{BOTH} {STILLS} {H264} -c:a libopus",
    "screen.mp4": f"{BOTH} {STILLS} {H264}",
    "claims 1 fps.mkv": f"{BOTH} {H264} -c:a pcm_s16le",
    "claims 1000 fps.mkv": f"{BOTH} {H264} -c:a pcm_s16le",
    "late sound.mkv": f"{BOTH} -af atrim=0.5 {H264} -c:a pcm_s16le",
    "late sound.mp4": f"{BOTH} -af atrim=0.5 {H264}",
    "late picture.mkv": f"{BOTH} -vf trim=0.5 {H264} -c:a flac",
    "late picture.ts": f"{BOTH} -vf trim=0.5 {H264}",
    "gap.mkv": f"{BOTH} -af aselect='not(between(t,2,2.5))' {H264} -c:a pcm_s16le",
    "gap.mp4": f"{BOTH} -af aselect='not(between(t,2,2.5))' {H264}",
    "cut.mp4": "-ss 1.1 -i {constant} -c copy",
    "cut.mkv": "-ss 1.1 -i {constant} -c copy",
    "cut after opening.mp4": "-i {constant} -ss 0.3 -c copy",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("time")

    @functools.cache
    def make(name):
        path, options = folder / name.replace(" ", "_"), FILES[name]
        ffmpeg(options.format(constant=make("constant.mp4")) if "{" in options else options, path)
        if name.startswith("claims"):
            default_duration, data = b"\x23\xe3\x83\x84", path.read_bytes()
            at = data.index(default_duration) + 4
            claim = (10**9 // int(name.split()[1])).to_bytes(4, "big")
            path.write_bytes(data[:at] + claim + data[at + 4 :])
        return path

    return make


def onsets(is_on, rate):
    times = is_on.nonzero()[:, 0] / float(rate)
    return times[times.diff(prepend=torch.tensor([-1.0])) > 0.5].tolist()


def beeps(audio):
    return onsets(audio["waveform"][0, 0].abs() > 0.2, audio["sample_rate"])


def assert_in_step(footage, flashes):
    parts = footage.get_components()
    seen = onsets(parts.images[:, 16, 24, 0] > 0.5, footage.rate)
    assert len(seen) == flashes
    assert beeps(parts.audio) == pytest.approx(seen, abs=1 / float(footage.rate))


@pytest.mark.parametrize("name", FILES)
def test_the_frames_are_ffmpegs_and_the_sound_is_in_step(made, name):
    footage = footage_from(made(name), pytest.fail)
    assert footage.rate == 30
    assert_in_step(footage, 2)
    # Where a rate is constant, every frame once.
    is_variable = name.startswith(("screen", "theora"))
    expected = shown(made(name), 32, 32, "fps=30" if is_variable else "null")[:, 16, 8, 0]
    ours = footage.get_components().images[:, 16, 8, 0]
    torch.testing.assert_close(ours, expected, rtol=0, atol=1.2 / 255)


@pytest.mark.parametrize("by", ["span", "trim"])
@pytest.mark.parametrize("name", FILES)
def test_parts_laid_end_to_end_equal_the_whole(made, name, by):
    path = made(name)
    if by == "span":
        spans = (0, 23), (23, 1), (24, 43), (67, 0)
        parts = [footage_from(path, pytest.fail, *span) for span in spans]
    else:
        trims = (0, 1.25), (1.25, 0.75), (2, 0)
        parts = [footage_from(path, pytest.fail, start_time=a, duration=b) for a, b in trims]
    whole = footage_from(path, pytest.fail).get_components()
    parts = [part.get_components() for part in parts]
    assert {part.frame_rate for part in parts} == {whole.frame_rate}
    assert torch.equal(torch.cat([part.images for part in parts]), whole.images)
    sound = torch.cat([part.audio["waveform"] for part in parts], -1)
    assert torch.equal(sound, whole.audio["waveform"])


@pytest.mark.parametrize("name", ["constant.ts", "cut.mp4", "late sound.mkv"])
def test_a_trim_counts_from_the_start_of_a_players_clock(made, name):
    footage = footage_from(made(name), pytest.fail, start_time=1.43)
    expected = shown(made(name), 32, 32, "trim=1.43")[:, 16, 8, 0]
    ours = footage.get_components().images[:, 16, 8, 0]
    torch.testing.assert_close(ours, expected, rtol=0, atol=1.2 / 255)
    assert_in_step(footage, 1 if name == "cut.mp4" else 2)


@pytest.mark.parametrize("name", ["screen.mkv", "late sound.mp4", "cut.mkv"])
def test_both_nodes_keep_the_sound_in_step(made, tmp_path, monkeypatch, name):
    hidden = types.SimpleNamespace(prompt=None, extra_pnginfo=None)
    monkeypatch.setattr(HaloDecodeToVideo, "hidden", hidden, raising=False)
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)})
    video = InputImpl.VideoFromFile(str(made(name)))
    latent, audio, fps, _ = HaloEncodeFromVideo.execute(video, vae, start_frame=7).args
    (saved,) = HaloDecodeToVideo.execute(latent, vae, audio, fps, trim_start=5)[0]
    path = saved.get_stream_source()
    heard = torch.frombuffer(bytearray(ffmpeg(f"-i {path} -f f32le")), dtype=torch.float32)
    seen = onsets(shown(path, 32, 32)[:, 16, 24, 0] > 0.5, 30)
    assert len(seen) == 2 and onsets(heard.abs() > 0.2, 48000) == pytest.approx(seen, abs=1 / 30)


def test_a_recording_that_ends_on_a_still_keeps_its_later_sound(tmp_path):
    stills = "-vf select='lt(t,0.5)+between(t,1.5,1.9)'"
    ffmpeg(f"{BOTH} {stills} {H264} -c:a pcm_s16le", path := tmp_path / "a.mkv")
    footage = footage_from(path, pytest.fail)
    assert footage.get_duration() == 4
    assert beeps(footage.audio) == pytest.approx([1.6, 3.2], abs=0.002)


@pytest.mark.parametrize("offset", [0, 500], ids=["back", "ahead"])
def test_joined_broadcasts_whose_clock_and_sound_format_change_play_on(tmp_path, offset):
    first = ffmpeg(f"{BOTH} -t 2 {H264} -c:a aac -ac 2 -f mpegts")
    second = f"{BOTH} {H264} -c:a aac -ac 1 -ar 32000 -output_ts_offset {offset} -f mpegts"
    (path := tmp_path / "a.ts").write_bytes(first + ffmpeg(second))
    footage = footage_from(path, lambda message: None)
    assert (footage.count, footage.rate) == (180, 30)
    assert (footage.audio["waveform"].shape[1], footage.audio["sample_rate"]) == (2, 48000)
    assert_in_step(footage, 3)
    assert_in_step(footage_from(path, lambda message: None, 130), 1)


def test_a_bad_packet_of_sound_costs_only_itself(made, tmp_path):
    data = bytearray(made("constant.mp4").read_bytes())
    with av.open(str(made("constant.mp4"))) as container:
        bad = [packet for packet in container.demux(audio=0) if packet.size][80]
    data[bad.pos : bad.pos + bad.size] = b"\x55" * bad.size
    (path := tmp_path / "a.mp4").write_bytes(data)
    warnings = []
    assert_in_step(footage_from(path, warnings.append), 2)
    assert len(warnings) == 1 and "damaged sound at 1.69 s" in warnings[0]
    assert beeps(footage_from(path, pytest.fail, 90).audio) == pytest.approx([0.2], abs=0.002)


def test_jitter_in_the_sounds_timestamps_leaves_no_click(tmp_path):
    tone = "-f lavfi -i sine=r=48000:d=4:samples_per_frame=4800"
    jitter = "-af asetpts='PTS+1500*mod(N/4800,2)'"
    ffmpeg(f"{PICTURE} {tone} {jitter} {H264} -c:a pcm_s16le", path := tmp_path / "a.mkv")
    expected = np.frombuffer(ffmpeg(f"{tone} -f f32le"), np.float32)
    assert np.array_equal(footage_from(path, pytest.fail).audio["waveform"][0, 0], expected)


@pytest.mark.parametrize("default", [0, 1, 2])
def test_the_default_track_is_taken(tmp_path, default):
    tracks = " ".join(f"-map 1 -ac:a:{n} {ac} -disposition:a:{n} 0" for n, ac in enumerate("128"))
    options = f"{BOTH} -t 0.2 -map 0 {tracks} -disposition:a:{default} default -c:a pcm_s16le"
    ffmpeg(options, path := tmp_path / "a.mkv")
    assert footage_from(path, pytest.fail).audio["waveform"].shape[1] == (1, 2, 8)[default]


def test_a_stream_without_timestamps_has_every_frame_once(tmp_path):
    ffmpeg(f"{PICTURE} {H264}", path := tmp_path / "a.h264")
    footage = footage_from(path, pytest.fail, 50)
    assert footage.rate == 30
    ours, expected = footage.get_components().images, shown(path, 32, 32)[50:, ..., :3]
    torch.testing.assert_close(ours, expected, rtol=0, atol=1.2 / 255)


@pytest.mark.parametrize("rate", ["24000/1001", "25/2", "30000/1001", "60", "240", "1/2"])
@pytest.mark.parametrize("claim", [None, Fraction(1), Fraction(1000)])
def test_a_constant_rate_is_found_in_milliseconds_whatever_is_claimed(rate, claim):
    line = timeline([round(float(n / Fraction(rate)), 3) for n in range(300)], [claim])
    assert (line.rate, list(line.slots)) == (Fraction(rate), list(range(300)))


@pytest.mark.parametrize("seed", range(20))
def test_a_variable_rate_keeps_every_frame_within_a_frame_of_its_time(seed):
    draw = random.Random(seed)
    rate, jitter = draw.choice([10, 24, 29.97, 60, 120]), draw.choice([0, 0.1, 0.3])
    steps = np.cumsum(draw.choices([1, 2, 40], [20, 2, 1], k=400))
    times = np.array([(step + draw.uniform(-jitter, jitter)) / rate for step in steps])
    line = timeline(times.tolist(), [Fraction(1000)])
    assert not line.dropped and line.rate <= max(1.05 * rate, 24)
    assert abs(np.array(line.slots) / float(line.rate) - (times - times[0])).max() <= 1 / line.rate


def test_one_missing_frame_does_not_change_the_rate():
    line = timeline([n / 30 for n in range(121) if n != 60], [Fraction(3600, 121)])
    assert (line.rate, line.slots[59:61]) == (30, [59, 61])


def test_a_burst_does_not_set_the_rate_and_its_loss_is_announced(tmp_path):
    burst = "-vf settb=1/1000,setpts='if(between(N,30,35),970+N,PTS)' -enc_time_base 1/1000"
    ffmpeg(f"{PICTURE} {burst} {H264}", path := tmp_path / "a.mkv")
    warnings = []
    assert footage_from(path, warnings.append).rate == 30
    assert len(warnings) == 1 and "4 of them are left out" in warnings[0]
