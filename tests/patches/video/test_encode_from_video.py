"""Halo Encode from Video against Get Video Components, Upscale Image and VAE Encode."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from comfy_api.latest import InputImpl, Types
from halo_support import synthetic_clip

from comfy_halo.nodes import HaloEncodeFromVideo
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.video import footage_of

FILES = {
    "plain": {},
    "mute": {"sound": False},
    "phone": {"turns": 1},
    "upside down": {"turns": 2},
    "phone, other way": {"turns": 3},
    "10 bits": {"codec": "libx265", "pix_fmt": "yuv420p10le", "matrix": 1},
    "full range": {"pix_fmt": "yuvj420p", "range": 2},
    "full range, 10 bits": {"pix_fmt": "yuv420p10le", "range": 2, "matrix": 1},
    "bt601": {"matrix": 6},
    "bt709": {"matrix": 1, "size": (32, 64)},
    "bt709, unaligned": {"matrix": 1},
    "odd": {"codec": "libvpx-vp9", "size": (35, 51), "suffix": "webm", "sound": False},
    "odd 444": {"pix_fmt": "yuv444p", "size": (35, 51), "suffix": "mkv"},
    "alpha": {"codec": "prores_ks", "pix_fmt": "yuva444p10le", "suffix": "mov"},
    "png": {"codec": "png", "pix_fmt": "rgba", "suffix": "mov"},
    "gif": {"codec": "gif", "pix_fmt": "rgb8", "suffix": "gif", "sound": False},
    "broadcast": {"codec": "mpeg2video", "suffix": "ts", "sound": False},
}


def make(folder, frames=11, size=(36, 52), codec="libx264", pix_fmt="yuv420p", **more):
    path = folder / f"naïve 雪.{more.get('suffix', 'mp4')}"
    options = {"movflags": "faststart"} if path.suffix == ".mp4" and more.get("front", 1) else {}
    clip = synthetic_clip(frames, *size)
    with av.open(str(path), "w", options=options) as container:
        quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        video = container.add_stream(codec, 25, quiet | {"g": "5"})
        context = video.codec_context
        context.height, context.width, context.pix_fmt = *size, pix_fmt
        context.colorspace, context.color_range = more.get("matrix", 2), more.get("range", 0)
        context.color_trc = more.get("curve", 2)
        container.metadata["title"] = "cafe"
        sound = container.add_stream("aac", 44100) if more.get("sound", True) else None
        for index, picture in enumerate(torch.cat([clip, clip[..., :1]], -1)):
            frame = av.VideoFrame.from_ndarray((picture * 255).byte().numpy(), format="rgba")
            frame.pts, frame.time_base = index, Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if sound:
            tone = np.sin(np.arange(2 * 1764 * frames, dtype=np.float32) / 20).reshape(2, -1) / 2
            frame = av.AudioFrame.from_ndarray(tone, format="fltp", layout="stereo")
            frame.sample_rate, frame.pts = 44100, 0
            container.mux([*sound.encode(frame), *sound.encode(None)])
    if turns := more.get("turns"):  # a phone stores this matrix in the track's header
        cos, sin = [(0, 1 << 16), (-1 << 16, 0), (0, -1 << 16)][turns - 1]
        data = bytearray(path.read_bytes())
        struct.pack_into(">5i", data, data.index(b"tkhd") + 44, cos, sin, 0, -sin, cos)
        path.write_bytes(data)
    return path


def assert_same(ours, theirs):
    assert torch.equal(ours.images, theirs.images) and ours.frame_rate == theirs.frame_rate
    assert ours.alpha is theirs.alpha or torch.equal(ours.alpha, theirs.alpha)
    assert (ours.audio is None) == (theirs.audio is None)
    if theirs.audio:
        assert ours.audio["sample_rate"] == theirs.audio["sample_rate"]
        assert torch.equal(ours.audio["waveform"], theirs.audio["waveform"])


@pytest.mark.parametrize("kind", FILES)
def test_a_file_reads_as_in_get_video_components(tmp_path, kind):
    video, warnings = InputImpl.VideoFromFile(str(make(tmp_path, **FILES[kind]))), []
    theirs = video.get_components()
    assert_same(footage_of(video, warnings.append).get_components(), theirs)
    assert len(theirs.images) == 11 and not warnings
    assert (theirs.images.shape[1] > theirs.images.shape[2]) == kind.startswith("phone")


@pytest.mark.parametrize("window", [(0.25, 0), (0.1, 0.2), (0, 0.2), (-0.2, 0)])
def test_video_slice_and_buffers_are_honoured(tmp_path, window):
    data = io.BytesIO(make(tmp_path).read_bytes())
    video = InputImpl.VideoFromFile(data, start_time=window[0], duration=window[1])
    whole, images = InputImpl.VideoFromFile(data).get_components(), video.get_components().images
    # ComfyUI starts the sound at the trim's time, which is up to a frame before its first frame.
    first = next(n for n, image in enumerate(whole.images) if torch.equal(image, images[0]))
    stop = (first + len(images)) * 1764 if window[1] else None
    sound = whole.audio | {"waveform": whole.audio["waveform"][..., first * 1764 : stop]}
    expected = Types.VideoComponents(images, whole.frame_rate, sound)
    assert_same(footage_of(video, pytest.fail).get_components(), expected)


@pytest.mark.parametrize("held_in", ["file", "components", "footage"])
def test_a_span_has_its_own_frames_and_sound(tmp_path, held_in):
    video = InputImpl.VideoFromFile(str(make(tmp_path)))
    whole = video.get_components()
    if held_in != "file":
        in_ram = InputImpl.VideoFromComponents(whole)
        video = in_ram if held_in == "components" else footage_of(video, pytest.fail)
    sound = whole.audio | {"waveform": whole.audio["waveform"][..., 3 * 1764 : 9 * 1764]}
    expected = Types.VideoComponents(whole.images[3:9], whole.frame_rate, sound)
    assert_same(footage_of(video, pytest.fail, 3, 6).get_components(), expected)
    warnings = []
    assert footage_of(video, warnings.append, 8, 6).count == 3 and "ends after 3" in warnings[0]
    with pytest.raises(ValueError, match="start_frame is 11, but the video has only 11"):
        footage_of(video, pytest.fail, 11)


@pytest.mark.parametrize(
    ("family", "kind", "size"),
    [
        ("wan21", "phone", {}),
        ("wan21", "alpha", {"width": 44, "upscale_method": "lanczos"}),
        ("seedvr2", "odd", {"scale_by": 0.7}),
        ("flux", "plain", {"height": 24, "upscale_method": "area"}),
    ],
)
def test_the_latent_is_that_of_comfyuis_nodes(tmp_path, small, machine, family, kind, size):
    from comfy_extras.nodes_seedvr import SeedVR2Preprocess

    import nodes

    vae, video = small(family), InputImpl.VideoFromFile(str(make(tmp_path, **FILES[kind])))
    parts, method = video.get_components(), size.get("upscale_method", "bicubic")
    if "scale_by" in size:
        (resized,) = nodes.ImageScaleBy().upscale(parts.images, method, size["scale_by"])
    else:
        sides = size.get("width", 0), size.get("height", 0)
        (resized,) = nodes.ImageScale().upscale(parts.images, method, *sides, "disabled")
    pixels = SeedVR2Preprocess.execute(resized)[0] if family == "seedvr2" else resized
    if family == "wan21":
        pixels = resized[[*range(11), 10, 10]]
    (expected,) = nodes.VAEEncode().encode(vae, pixels)

    output = HaloEncodeFromVideo.execute(video, patch_vae(vae), **size)
    latent, audio, fps, source = output.args
    kept = vae.vae_encode_crop_pixels(resized)
    torch.testing.assert_close(latent["samples"], expected["samples"], rtol=0, atol=2e-3)
    torch.testing.assert_close(source.get_components().images, kept, rtol=0, atol=1e-5)
    assert (fps, audio is None) == (float(parts.frame_rate), parts.audio is None)
    assert len(output.ui["warnings"]) == (bool(size) and family != "seedvr2")  # of the crop
    assert not records.latest()["ran_stock"]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_file_that_is_cut_short_says_so(tmp_path, suffix):
    path, warnings = make(tmp_path, frames=60, suffix=suffix, sound=False), []
    video = InputImpl.VideoFromFile(str(path))
    whole = video.get_components().images
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frames = footage_of(video, warnings.append).get_components().images
    assert 10 < len(frames) < 60 and torch.equal(frames[:10], whole[:10])
    assert torch.equal(frames.unique_consecutive(dim=0), video.get_components().images)
    assert len(warnings) == 1 and f"naïve 雪.{suffix} is cut short" in warnings[0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no index", "cut short, damaged or not a video"),
        ("empty", "cut short, damaged or not a video"),
        ("text", "cut short, damaged or not a video"),
        ("header only", "no frame that can be read"),
        ("missing", "No such file"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, fault, message):
    path = make(tmp_path, front=fault != "no index")
    data = path.read_bytes()
    rest = {"no index": data[:2000], "header only": data[: data.index(b"mdat") + 4], "empty": b""}
    path.unlink() if fault == "missing" else path.write_bytes(rest.get(fault, b"<html>" * 99))
    with pytest.raises(ValueError, match=f"雪.mp4 .*{message}"):
        footage_of(InputImpl.VideoFromFile(str(path)), lambda message: None)


@pytest.mark.parametrize("count", [0, 40])
def test_damage_is_named_in_any_span(tmp_path, count):
    path, warnings = make(tmp_path, frames=60, sound=False), []
    with av.open(str(path)) as container:
        place = list(container.demux(video=0))[19].pos
    with path.open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 8)
    video = InputImpl.VideoFromFile(str(path))
    frames = footage_of(video, warnings.append, 0, count).get_components().images
    assert len(frames) == (count or 60)  # the lost frame's time is filled by the one before it
    decodable = video.get_components().images[: len(frames) - 1]
    assert torch.equal(frames.unique_consecutive(dim=0), decodable)
    assert len(warnings) == 1 and "is damaged" in warnings[0]


def test_a_title_in_another_encoding_changes_nothing(tmp_path):
    video = InputImpl.VideoFromFile(str(path := make(tmp_path)))
    clean = video.get_components()
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert_same(footage_of(video, pytest.fail).get_components(), clean)


def test_a_phones_hdr_is_read_as_comfyui_reads_it_and_noticed(tmp_path):
    path, warnings = make(tmp_path, pix_fmt="yuv420p10le", matrix=9, curve=18), []
    video = InputImpl.VideoFromFile(str(path))
    assert_same(footage_of(video, warnings.append).get_components(), video.get_components())
    assert len(warnings) == 1 and "is HDR (HLG)" in warnings[0]


def test_a_trim_past_the_end_is_named(tmp_path):
    video = InputImpl.VideoFromFile(str(make(tmp_path)), start_time=9)
    with pytest.raises(ValueError, match="Trim Video chose, from 9 s on"):
        footage_of(video, pytest.fail)


@pytest.mark.parametrize("window", [(0.25, 0), (0.1, 0.2), (0.12, 9), (-0.2, 0)])
def test_the_source_output_is_trimmed_as_its_file_is(tmp_path, window):
    video = InputImpl.VideoFromFile(str(make(tmp_path, sound=False)))
    source = footage_of(video, pytest.fail)
    ours, theirs = (each.as_trimmed(*window, strict_duration=False) for each in (source, video))
    assert_same(ours.get_components(), theirs.get_components())
    assert source.as_trimmed(0.12, 9, strict_duration=True) is None


@pytest.mark.parametrize("size", [(14, 16), (16, 14)])
def test_a_picture_too_small_for_comfyui_is_not_called_damaged(tmp_path, size):
    video = InputImpl.VideoFromFile(str(make(tmp_path, size=size)))
    with pytest.raises(av.FFmpegError):
        video.get_components()
    with pytest.raises(ValueError, match="sides of at least 16"):
        footage_of(video, pytest.fail).get_components()
