"""A file's picture is the one that a player shows, and only damage is called damage."""

import struct

import av
import pytest
import torch
from comfy_api.latest import InputImpl
from halo_support import synthetic_clip, worst_frame_psnr
from halo_support.video import ffmpeg, footage_from, shown
from PIL import Image

CHART = "-f lavfi -i testsrc2=64x32:r=25:d=0.12"
LONG = "-f lavfi -i testsrc2=128x96:r=25:d=3"
ONE = 1 << 16


def images(footage):
    return footage.get_components().images


def with_matrix(path, a, b, c, d):
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a * ONE, b * ONE, 0, c * ONE, d * ONE)
    path.write_bytes(data)


@pytest.mark.parametrize("first", [1, -1])
@pytest.mark.parametrize("second", [1, -1])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_all_eight_orientations(tmp_path, first, second, is_swapped):
    ffmpeg(f"{CHART} -c:v png", path := tmp_path / "a.mov")
    with_matrix(path, *((0, first, second, 0) if is_swapped else (first, 0, 0, second)))
    expected = shown(path, *((64, 32) if is_swapped else (32, 64)))[..., :3]
    assert torch.equal(images(footage_from(path, pytest.fail)), expected)


@pytest.mark.parametrize(
    ("name", "aspect", "is_turned", "size"),
    [
        ("a.mp4", "3/2", False, (96, 32)),
        ("a.mkv", "3/4", False, (48, 32)),
        ("a.mp4", "2", True, (32, 128)),
    ],
)
def test_pixels_are_made_square(tmp_path, name, aspect, is_turned, size):
    options = f"{CHART} -vf format=yuv444p,gblur=2,setsar={aspect} -qp 0"
    ffmpeg(options, path := tmp_path / name)
    if is_turned:
        with_matrix(path, 0, 1, -1, 0)
    footage, (width, height) = footage_from(path, pytest.fail), size
    assert footage.get_dimensions() == size
    expected = shown(path, height, width, f"scale={width}:{height}")[..., :3]
    assert worst_frame_psnr(images(footage), expected) > 38
    assert footage.resized(0, 2 * height, 1, "area").get_dimensions() == (2 * width, 2 * height)
    # They are resized once, from the stored frames.
    stored = (64, 32) if is_turned else (32, 64)
    once = images(footage.resized(*stored[::-1], 1, "bicubic"))
    assert worst_frame_psnr(once, shown(path, *stored)[..., :3]) > 50


def test_a_resize_has_the_exact_shape_that_is_shown(tmp_path):
    ffmpeg(f"{CHART} -vf setdar=16/9", path := tmp_path / "a.mp4")
    assert footage_from(path, pytest.fail).resized(0, 144, 1, "area").get_dimensions() == (256, 144)


@pytest.mark.parametrize("matrix", ["bt709", "smpte170m"])
@pytest.mark.parametrize(
    ("pixels", "levels"), [("yuv420p", "tv"), ("yuvj420p", "pc"), ("yuv420p10le", "pc")]
)
def test_colours_follow_the_files_matrix_and_range(tmp_path, matrix, pixels, levels):
    tags = f"-pix_fmt {pixels} -colorspace {matrix} -color_range {levels}"
    ffmpeg(f"-f lavfi -i color=0xc04070:52x32:d=0.04 {tags}", path := tmp_path / "a.mp4")
    ours, expected = images(footage_from(path, pytest.fail)), shown(path, 32, 52)[..., :3]
    torch.testing.assert_close(ours, expected, rtol=0, atol=3 / 255)


@pytest.mark.parametrize("codec", ["libvpx-vp9", "libvpx"])
def test_webms_alpha_is_kept(tmp_path, codec):
    fade = "-vf format=yuva444p,geq=lum='p(X,Y)':cb=100:cr=150:a='4*X-N',format=yuva420p"
    matrix = "-colorspace bt709" if codec == "libvpx-vp9" else ""
    ffmpeg(f"{CHART} {fade} -c:v {codec} -auto-alt-ref 0 {matrix}", path := tmp_path / "a.webm")
    parts = footage_from(path, pytest.fail).get_components()
    expected = shown(path, 32, 64, before=f"-c:v {codec}")
    assert expected[..., 3].std() > 0.2
    ours = torch.cat([parts.images, parts.alpha], -1)
    torch.testing.assert_close(ours, expected, rtol=0, atol=3 / 255)


@pytest.mark.parametrize(("pixels", "bits"), [("yuv420p", 8), ("yuv420p10le", 10)])
def test_a_source_is_saved_in_its_own_bits(tmp_path, pixels, bits):
    ffmpeg(f"{CHART} -pix_fmt {pixels}", path := tmp_path / "a.mp4")
    source = footage_from(path, pytest.fail).resized(0, 0, 2, "bicubic").as_trimmed(0.04, 0)
    source.save_to(again := str(tmp_path / "b.mp4"))
    assert source.get_bit_depth() == InputImpl.VideoFromFile(again).get_bit_depth() == bits


def test_cover_art_is_not_a_picture(tmp_path):
    ffmpeg("-f lavfi -i color=red:48x48 -frames:v 1", cover := tmp_path / "cover.png")
    art = "-c:v:0 png -disposition:v:0 attached_pic"
    ffmpeg(f"-i {cover} -f lavfi -i sine=d=0.2 -map 0 -map 1 {art}", song := tmp_path / "a.mp4")
    with pytest.raises(ValueError, match="has no picture, only cover art"):
        footage_from(song, pytest.fail)

    ffmpeg(f"-i {cover} {CHART} -map 0 -map 1 {art}", path := tmp_path / "b.mp4")
    data = path.read_bytes()  # with its tags before its track, the cover is the first stream
    track, tags = data.rindex(b"trak") - 4, data.rindex(b"udta") - 4
    path.write_bytes(data[:track] + data[tags:] + data[track:tags])
    with av.open(str(path)) as container:
        assert container.streams.video[0].codec_context.width == 48
    assert images(footage_from(path, pytest.fail)).shape == (3, 32, 64, 3)


@pytest.mark.parametrize("channels", [3, 4])
def test_an_animated_webp_is_read_with_its_delays(tmp_path, channels):
    clip = (synthetic_clip(3, 20, 30) * 254 + 1).byte()
    clip = torch.cat([clip, clip[..., :1]], -1)[..., :channels]
    first, *rest = (Image.fromarray(frame.numpy()) for frame in clip)
    options = {"save_all": True, "append_images": rest, "lossless": True}
    first.save(path := tmp_path / "a.webp", duration=[40, 80, 120], **options)
    footage = footage_from(path, pytest.fail)
    assert (footage.rate, footage.has_alpha) == (25, channels == 4)
    ours = torch.stack(list(footage.frames(footage.has_alpha)))
    assert torch.equal(ours, clip[[0, 1, 1, 2, 2, 2]] / 255)


def test_frames_of_a_new_size_are_scaled_to_the_first(tmp_path):
    flat = "-f lavfi -i color=0x4080c0:{}:r=25:d=0.2 -c:v libx264 -f h264".format
    (path := tmp_path / "a.h264").write_bytes(ffmpeg(flat("64x32")) + ffmpeg(flat("96x48")))
    warnings = []
    ours = images(footage_from(path, warnings.append))
    torch.testing.assert_close(ours, shown(path, 32, 64)[..., :3], rtol=0, atol=3 / 255)
    assert len(ours) == 10 and len(warnings) == 1 and "changes its size" in warnings[0]


@pytest.mark.parametrize(
    ("name", "codec", "damage"),
    [
        ("a.ts", "libx264 -qp 5", "lost"),
        ("a.ts", "mpeg2video -q:v 2", "lost"),
        ("a.ts", "libx265 -x265-params log-level=none:keyint=25:qp=5", "lost"),
        ("a.mp4", "libx264 -qp 5", "inside a frame"),
        ("a.mp4", "libx265 -x265-params log-level=none:keyint=25:qp=5", "zeros"),
        ("a.mp4", "libx264 -qp 5", "zeros"),
        ("a.mkv", "libx264 -qp 5", "between frames"),
        ("a.webm", "libvpx-vp9 -cpu-used 8 -b:v 2M", "between frames"),
        ("a.avi", "mpeg4 -q:v 2", "inside a frame"),
    ],
)
def test_damage_in_mid_file_is_announced_and_costs_no_time(tmp_path, name, codec, damage):
    ffmpeg(f"{LONG} -g 25 -c:v {codec}", path := tmp_path / name)
    intact, data = images(footage_from(path, pytest.fail)), bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[30]
    if damage == "lost":
        del data[packet.pos + 188 : packet.pos + 3 * 188]
    elif damage == "inside a frame":
        data[packet.pos + 40 : packet.pos + packet.size] = b"\xff" * (packet.size - 40)
    else:
        start = packet.pos - 8 * (damage == "between frames")
        data[start : start + packet.size] = bytes(packet.size)
    path.write_bytes(data)

    warnings = []
    ours = images(footage_from(path, warnings.append))
    assert len(warnings) == 1 and "is damaged at 1." in warnings[0]
    assert len(ours) == 75 and torch.equal(ours[:20], intact[:20])
    assert torch.equal(ours[55:], intact[55:])
    assert torch.equal(images(footage_from(path, pytest.fail, 55)), intact[55:])
    assert torch.equal(images(footage_from(path, pytest.fail, 0, 20)), intact[:20])


def test_a_recording_that_starts_between_keyframes_is_not_damaged(tmp_path):
    data = ffmpeg(f"{LONG} -g 25 -c:v libx264 -f mpegts")
    (path := tmp_path / "a.ts").write_bytes(data[len(data) // 188 // 5 * 188 :])
    assert footage_from(path, pytest.fail).count == len(shown(path, 96, 128)) == 50
