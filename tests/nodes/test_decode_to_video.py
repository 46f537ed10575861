"""Halo Decode to Video: the files it writes, read back, and what a failure leaves."""

import contextlib
import ctypes
import errno
import json
import math
import platform
import resource
import urllib.parse
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import folder_paths
import numpy as np
import psutil
import pytest
import torch
from halo_support import seeded_latent, seeded_vae, synthetic_clip, worst_frame_psnr
from halo_support.server import Event, Graph, Server, node

from comfy_halo.patches import patch_vae
from comfy_halo.patches._video import decode_to_video
from comfy_halo.patches._video_writer import CODECS, Sound, VideoSettings, VideoWriter

SETTINGS = VideoSettings(16, "h264", 100, {})


def read_frames(path: Path) -> torch.Tensor:
    """Decode as a player does, by the colour tags in the file."""
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="gbrpf32le") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).clamp(0, 1)


def write(
    path: Path, clip: torch.Tensor, settings: VideoSettings, sound: Sound | None = None
) -> None:
    writer = VideoWriter(path, settings, sound)
    for frames in clip.split(4):
        writer.write(frames)
    writer.close()


def luma(frames: torch.Tensor) -> torch.Tensor:
    """Seeded weights decode to coloured noise, of which 4:2:0 keeps only this."""
    return frames @ torch.tensor([[0.2126], [0.7152], [0.0722]])


@pytest.fixture(scope="module")
def stock() -> Any:
    return seeded_vae("wan21", dim=16, dtype=torch.float32, device="cpu")


@pytest.fixture
def output(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    (tmp_path / "output").mkdir()
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    with torch.inference_mode():
        yield tmp_path / "output"


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_keeps_the_picture_and_the_timing(tmp_path: Path, codec: str) -> None:
    clip = synthetic_clip(9, 144, 176)
    write(tmp_path / "a.mp4", clip, VideoSettings(29.97, codec, 100, {}))

    assert worst_frame_psnr(luma(read_frames(tmp_path / "a.mp4")), luma(clip)) > 40
    with av.open(str(tmp_path / "a.mp4")) as container:
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx([index / 29.97 for index in range(9)], abs=1e-4)


@pytest.fixture
def poisoned_heap() -> Iterator[None]:
    """Have glibc fill each allocation, so that an encoder's unset field is never zero by luck."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("needs glibc")
    libc, m_perturb = ctypes.CDLL(None), -6
    # This fills with 0xFF, so the field reads -1. FFmpeg would repair a time that overflows.
    libc.mallopt(m_perturb, 0x100)
    yield
    libc.mallopt(m_perturb, 0)


@pytest.mark.parametrize(
    "sound", [None, Sound(torch.zeros(2, 48000), 48000)], ids=["mute", "sound"]
)
@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.usefixtures("poisoned_heap")
def test_a_clip_shorter_than_the_encoders_delay_is_whole(
    tmp_path: Path, codec: str, length: int, sound: Sound | None
) -> None:
    clip = synthetic_clip(length, 144, 176)
    write(tmp_path / "a.mp4", clip, VideoSettings(16, codec, 100, {}), sound)

    with av.open(str(tmp_path / "a.mp4")) as container:
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx([index / 16 for index in range(length)], abs=1e-4)
    assert worst_frame_psnr(luma(read_frames(tmp_path / "a.mp4")), luma(clip)) > 40


@pytest.mark.parametrize("codec", CODECS)
def test_colour_is_bt709_and_tagged_so(tmp_path: Path, codec: str) -> None:
    red = torch.tensor([1.0, 0.0, 0.0]).expand(2, 64, 64, 3)
    write(tmp_path / "a.mp4", red, VideoSettings(16, codec, 100, {}))

    with av.open(str(tmp_path / "a.mp4")) as container:
        frame = next(container.decode(video=0))
        context = container.streams.video[0].codec_context
        tags = (context.colorspace, context.color_primaries, context.color_trc, context.color_range)
    assert tags == (1, 1, 13, 1)  # BT.709 matrix and primaries, sRGB curve, limited range
    bits = frame.format.components[0].bits
    y = np.frombuffer(frame.planes[0], np.uint8 if bits == 8 else np.uint16)[0] / 2 ** (bits - 8)
    assert y == pytest.approx(16 + 219 * 0.2126, abs=1.5)  # BT.601 would give 81


def test_quality_trades_size_for_picture(tmp_path: Path) -> None:
    clip = synthetic_clip(9, 144, 176)
    low, high = tmp_path / "low.mp4", tmp_path / "high.mp4"
    write(low, clip, VideoSettings(16, "h264", 20, {}))
    write(high, clip, VideoSettings(16, "h264", 80, {}))
    assert low.stat().st_size < high.stat().st_size
    assert worst_frame_psnr(read_frames(low), clip) + 3 < worst_frame_psnr(read_frames(high), clip)


@pytest.mark.parametrize(
    ("channels", "rate", "seconds"), [(1, 22051, 1), (2, 44100, 5), (6, 48000, 2)]
)
def test_sound_is_in_step_and_as_long_as_the_clip(
    tmp_path: Path, channels: int, rate: int, seconds: int
) -> None:
    time = torch.arange(rate * seconds) / rate
    beep = 0.5 * (2 * math.pi * 440 * time).sin() * (time >= 0.5)
    sound = Sound(beep.expand(channels, -1), rate)
    write(tmp_path / "a.mp4", synthetic_clip(32, 32, 32), SETTINGS, sound)

    with av.open(str(tmp_path / "a.mp4")) as container:
        frames = list(container.decode(audio=0))
    heard = np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
    times = frames[0].time + np.arange(heard.shape[1]) / frames[0].sample_rate
    loud = times[np.abs(heard[0]) > 0.25]
    assert len(heard) == channels
    assert (loud[0], loud[-1]) == pytest.approx((0.5, min(seconds, 2)), abs=0.005)
    assert times[-1] == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("codec", CODECS)
def test_a_slide_show_with_sound_is_playable(tmp_path: Path, codec: str) -> None:
    clip, silence = synthetic_clip(2, 64, 64), Sound(torch.zeros(1, 1), 48000)
    write(tmp_path / "a.mp4", clip, VideoSettings(0.01, codec, 100, {}), silence)

    with av.open(str(tmp_path / "a.mp4")) as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 100])


def test_the_writers_ram_is_flat(tmp_path: Path) -> None:
    clip = synthetic_clip(4, 128, 192)
    writer = VideoWriter(tmp_path / "a.mp4", VideoSettings(16, "h264", 0, {}))
    used = []
    for _ in range(500):
        writer.write(clip)
        used.append(psutil.Process().memory_info().rss)
    writer.close()
    assert used[-1] - used[50] < 24 * 2**20  # those frames are 63 MiB even as 8-bit YUV


@pytest.mark.parametrize("patched", [True, False])
def test_each_clip_of_a_batch_gets_a_file(output: Path, stock: Any, patched: bool) -> None:
    latent = seeded_latent(3, 4, 6, batch=2)
    vae = patch_vae(stock) if patched else stock
    files = decode_to_video(vae, latent, "sub/%width%x%height%", SETTINGS)

    assert files == [("48x32_00001_.mp4", "sub"), ("48x32_00002_.mp4", "sub")]
    assert len(list((output / "sub").iterdir())) == 2
    for (name, _), expected in zip(files, stock.decode(latent), strict=True):
        assert worst_frame_psnr(luma(read_frames(output / "sub" / name)), luma(expected)) > 38


def test_a_name_taken_meanwhile_is_not_overwritten(
    output: Path, stock: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    taken, stop = output / "clip_00001_.mp4", VideoWriter.stop
    monkeypatch.setattr(VideoWriter, "stop", lambda self: (taken.write_text("mine"), stop(self)))
    files = decode_to_video(patch_vae(stock), seeded_latent(1, 2, 2), "clip", SETTINGS)
    assert files == [("clip_00002_.mp4", "")]
    assert taken.read_text() == "mine"


@contextlib.contextmanager
def room_for(size: int) -> Iterator[None]:
    """Like a disk that fills: a write past `size` is cut short, and the next one fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_a_playable_partial_file(output: Path, stock: Any) -> None:
    vae, latent = patch_vae(stock), seeded_latent(21, 4, 4)
    ((name, _),) = decode_to_video(vae, latent, "clip", SETTINGS)
    whole = (output / name).read_bytes()

    with (
        room_for(len(whole) // 2),
        pytest.raises(OSError, match=r"00002_\.partial\.mp4") as failure,
    ):
        decode_to_video(vae, latent, "clip", SETTINGS)
    kept = read_frames(output / "clip_00002_.partial.mp4")

    assert failure.value.errno == errno.EFBIG
    assert f"first {len(kept)} frames" in str(failure.value)
    assert 16 <= len(kept) < 81
    assert torch.equal(kept[:12], read_frames(output / name)[:12])
    assert (output / name).read_bytes() == whole
    assert decode_to_video(vae, latent[:, :, :1], "clip", SETTINGS) == [("clip_00003_.mp4", "")]


def test_a_failure_before_the_first_frame_leaves_nothing(output: Path, stock: Any) -> None:
    with pytest.raises(ValueError, match="another model"):
        decode_to_video(patch_vae(stock), seeded_latent(1, 2, 2, channels=4), "clip", SETTINGS)
    assert list(output.iterdir()) == []


@pytest.mark.parametrize("codec", ["h265", "av1"])
def test_frames_too_small_for_the_codec_are_refused(output: Path, stock: Any, codec: str) -> None:
    settings = VideoSettings(16, codec, 70, {})
    with pytest.raises(ValueError, match=f"16x8; {codec} needs sides of at least 16"):
        decode_to_video(patch_vae(stock), seeded_latent(1, 1, 2), "clip", settings)
    assert list(output.iterdir()) == []


def test_a_prefix_cannot_leave_the_output_folder(output: Path, stock: Any) -> None:
    with pytest.raises(Exception, match="outside the output folder"):
        decode_to_video(stock, seeded_latent(1, 2, 2), "../clip", SETTINGS)
    assert list(output.parent.rglob("*")) == [output]


def graph_for(server: Server, latent: torch.Tensor, **options: Any) -> Graph:
    return {
        "stock": node("VAELoader", vae_name="wan21.safetensors"),
        "halo": node("HaloPatchVAE", vae=["stock", 0]),
        "input": server.load(latent),
        "video": node("HaloDecodeToVideo", samples=["input", 1], vae=["halo", 0], **options),
    }


@pytest.mark.slow
def test_the_node_saves_previews_and_embeds_the_workflow(server: Server, tmp_path: Path) -> None:
    graph = graph_for(server, seeded_latent(3, 8, 12), fps=24, quality=100, audio=["sound", 0])
    graph["sound"] = node("EmptyAudio", duration=1, sample_rate=44100, channels=2)
    graph["decode"] = node("VAEDecode", samples=["input", 1], vae=["stock", 0])
    graph["expected"] = server.save("decode")
    workflow = {"nodes": [], "note": "naïve 雪"}
    run = server.run(graph, extra_data={"extra_pnginfo": {"workflow": workflow}})

    assert run.outputs["video"]["animated"] == [True]
    (file,) = run.outputs["video"]["images"]
    path = tmp_path / "fetched.mp4"
    path.write_bytes(server.fetch(f"/view?{urllib.parse.urlencode(file)}"))
    assert worst_frame_psnr(luma(read_frames(path)), luma(server.tensor(run, "expected"))) > 38
    with av.open(str(path)) as container:
        assert json.loads(container.metadata["workflow"]) == workflow
        assert json.loads(container.metadata["prompt"])["video"]["inputs"]["fps"] == 24
        assert container.streams.video[0].guessed_rate == Fraction(24)
        assert len(container.streams.audio) == 1
    (record,) = server.records(run)
    assert not record["ran_stock"]
    assert "mma" in record["backend"] or not server.gpu


@pytest.mark.slow
def test_cancel_leaves_a_playable_partial_file(
    server: Server, cancel_on_progress: Callable[[Event], None]
) -> None:
    latent = seeded_latent(201, *((60, 104) if server.gpu else (8, 8)))
    graph = graph_for(server, latent, filename_prefix="cancelled/clip")
    run = server.run(graph, check=False, on_event=cancel_on_progress)

    assert run.error == "interrupted"
    (path,) = (server.output / "cancelled").iterdir()
    assert path.name == "clip_00001_.partial.mp4"
    with av.open(str(path)) as container:
        frames = sum(1 for _ in container.decode(video=0))
    assert 0 < frames < 801
    assert f"first {frames} frames are in {path}" in server.log


@pytest.mark.slow
@pytest.mark.gpu
def test_the_servers_ram_is_flat_from_81_to_2001_frames(gpu_server: Server) -> None:
    process = psutil.Process(gpu_server.process.pid)

    def peak_ram(frames: int) -> int:
        used = []
        graph = graph_for(gpu_server, seeded_latent((frames + 3) // 4, 32, 56), quality=20)
        gpu_server.run(graph, on_event=lambda _: used.append(process.memory_info().rss))
        return max(used)

    peak_ram(81)  # loads the weights and the kernels
    short, long = peak_ram(81), peak_ram(2001)
    # The long clip's latent is 55 MiB, and its frames would be 2,600.
    assert long - short < 400 * 2**20
