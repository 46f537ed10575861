"""Halo Decode to Video: the files it names and finishes, and what a failure leaves."""

import contextlib
import dataclasses
import errno
import json
import math
import os
import types
import urllib.parse
from collections.abc import Callable, Iterator
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import folder_paths
import psutil
import pytest
import torch
from comfy_api.latest import InputImpl
from halo_support import seeded_latent, seeded_vae, synthetic_clip, worst_frame_psnr
from halo_support.disk import room_for
from halo_support.server import Event, Graph, Server, node
from halo_support.video import large_workflow, luma, read_frames

from comfy_halo.nodes import HaloDecodeToVideo
from comfy_halo.patches import patch_vae
from comfy_halo.patches.video import decode as decode_module
from comfy_halo.patches.video import mp4
from comfy_halo.patches.video.formats import CODECS, FILE_CODECS, VideoSettings
from comfy_halo.patches.video.writer import VideoWriter

SETTINGS = VideoSettings(16, "h264", 100, {})


def decode_to_video(*arguments: Any) -> list[tuple[str, str]]:
    return [(file.name, file.subfolder) for file in decode_module.decode_to_video(*arguments)]


@pytest.fixture(scope="module")
def stock() -> Any:
    return seeded_vae("wan21", dim=16, dtype=torch.float32, device="cpu")


@pytest.fixture
def output(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    (tmp_path / "output").mkdir()
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    with torch.inference_mode():
        yield tmp_path / "output"


@pytest.mark.parametrize("patched", [True, False])
def test_each_clip_of_a_batch_gets_a_file(output: Path, stock: Any, patched: bool) -> None:
    latent = seeded_latent(3, 4, 6, batch=2)
    vae = patch_vae(stock) if patched else stock
    files = decode_to_video(vae, latent, "sub/%width%x%height%", SETTINGS)

    assert files == [("48x32_00001_.mp4", "sub"), ("48x32_00002_.mp4", "sub")]
    assert len(list((output / "sub").iterdir())) == 2
    for (name, _), expected in zip(files, stock.decode(latent), strict=True):
        assert worst_frame_psnr(luma(read_frames(output / "sub" / name)), luma(expected)) > 38


def test_each_clip_is_reported_as_soon_as_it_is_saved(output: Path, stock: Any) -> None:
    seen, settings = [], dataclasses.replace(SETTINGS, codec="png_sequence")

    def note(saved: Any) -> None:
        seen.append((saved.sequence, len(list(output.glob("*.mp4")))))

    latent = seeded_latent(1, 2, 2, batch=2)
    decode_module.decode_to_video(stock, latent, "a", settings, on_saved=note)
    assert seen == [(output / "a_00001_", 1), (output / "a_00002_", 2)]


@pytest.mark.parametrize("codec", ["h264", "prores_4444", "png_sequence"])
def test_a_stale_counter_overwrites_nothing(
    output: Path, stock: Any, monkeypatch: pytest.MonkeyPatch, codec: str
) -> None:
    def contents() -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in output.rglob("*.*")}

    settings = dataclasses.replace(SETTINGS, codec=codec)
    monkeypatch.setattr(folder_paths, "get_save_image_path", lambda *_: (output, "a", 1, "", "a"))
    decode_to_video(stock, seeded_latent(1, 2, 2), "a", settings)
    before = contents()
    decode_to_video(stock, seeded_latent(1, 2, 2, seed=1), "a", settings)
    assert before.items() < contents().items() and len(contents()) == 2 * len(before)


def test_a_name_taken_meanwhile_is_not_overwritten(
    output: Path, stock: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    taken, stop = output / "clip_00001_.mp4", VideoWriter.stop
    monkeypatch.setattr(VideoWriter, "stop", lambda self: (taken.write_text("mine"), stop(self)))
    files = decode_to_video(patch_vae(stock), seeded_latent(1, 2, 2), "clip", SETTINGS)
    assert files == [("clip_00002_.mp4", "")]
    assert taken.read_text() == "mine"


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

    assert failure.value.errno == errno.EFBIG and "Errno" not in str(failure.value)
    assert f"Free some space in {output}" in str(failure.value)
    assert f"first {len(kept)} frames" in str(failure.value)
    assert 16 <= len(kept) < 81
    # x264 now and then codes one frame another way, from the same input.
    distances = (kept[:12, None] - read_frames(output / name)).abs().mean((2, 3, 4))
    assert distances.argmin(1).tolist() == list(range(12)) and distances.diagonal().max() < 2 / 255
    assert (output / name).read_bytes() == whole
    assert decode_to_video(vae, latent[:, :, :1], "clip", SETTINGS) == [("clip_00003_.mp4", "")]


CLIP = synthetic_clip(40, 32, 32)


@pytest.fixture
def save(output: Path, stock: Any, monkeypatch: pytest.MonkeyPatch) -> Callable[..., Any]:
    """Runs the node on CLIP under a real workflow; gives its file and its warnings."""
    hidden = types.SimpleNamespace(prompt=None, extra_pnginfo={"workflow": large_workflow()})
    monkeypatch.setattr(HaloDecodeToVideo, "hidden", hidden, raising=False)

    def run(error: BaseException | None = None, **inputs: Any) -> tuple[Path, list[str]]:
        def decode(vae: Any, latent: Any, on_frames: Any, on_start: Any, **_: Any) -> None:
            on_start(len(CLIP))
            on_frames(CLIP)
            if error:
                raise error

        monkeypatch.setattr(decode_module, "decode_stream", decode)
        samples, inputs = {"samples": seeded_latent(1, 4, 4)}, {"filename_prefix": "a"} | inputs
        shown = HaloDecodeToVideo.execute(samples, stock, **inputs).ui.as_dict()
        (file,) = shown["images"]
        return output / file["subfolder"] / file["filename"], shown["warnings"]

    return run


def assert_whole(path: Path, indexed: bool = True) -> None:
    video = InputImpl.VideoFromFile(str(path))
    assert worst_frame_psnr(luma(read_frames(path)), luma(CLIP)) > 30
    assert json.loads(video.get_components().metadata["workflow"]) == large_workflow()
    assert video.get_frame_count() == len(CLIP) or not indexed


@pytest.mark.parametrize("codec", ["h264", "prores_422_hq", "ffv1", "exr_sequence"])
def test_warnings_reach_the_node_and_the_log(
    save: Any, caplog: pytest.LogCaptureFixture, codec: str
) -> None:
    audio = {"waveform": torch.full((1, 2, 100), math.nan), "sample_rate": 44100}
    path, warnings = save(
        codec=codec, audio=audio, filename_prefix="aux/%date:yyyy%: " + "雪" * 300
    )
    assert_whole(path)
    assert (path.parent.name, path.name[:7]) == ("aux_", f"{datetime.now().year}_ 雪")
    assert ["filename_prefix" in warnings[0], "NaN" in warnings[1]] == [True, True]
    assert all(warning in caplog.text for warning in warnings)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), MemoryError()], ids=["cancel", "error"])
@pytest.mark.parametrize("codec", FILE_CODECS)
def test_a_stopped_decode_leaves_its_frames_and_workflow(
    output: Path, save: Any, codec: str, error: BaseException
) -> None:
    with pytest.raises(type(error)):
        save(error, codec=codec, audio={"waveform": torch.zeros(1, 2, 9), "sample_rate": 44100})
    (path,) = output.iterdir()
    assert path.name == f"a_00001_.partial.{CODECS[codec].container}"
    assert_whole(path)


def test_a_disk_that_fills_inside_the_header_leaves_nothing(output: Path, save: Any) -> None:
    with room_for(50_000), pytest.raises(OSError, match="No frame had been written"):
        save()
    assert list(output.iterdir()) == []


@pytest.mark.parametrize("fault", ["full disk", "torn copy", "lost workflow"])
def test_a_failure_while_finishing_keeps_every_frame(
    output: Path, save: Any, monkeypatch: pytest.MonkeyPatch, fault: str
) -> None:
    remux = mp4._remux

    def faulty(source: Path, target: Path, contents: Any) -> None:
        with room_for(2000) if fault == "full disk" else contextlib.nullcontext():
            lost = {"metadata": {}} if fault == "lost workflow" else {}
            remux(source, target, dataclasses.replace(contents, **lost))
        if fault == "torn copy":
            os.truncate(target, target.stat().st_size - 100)

    monkeypatch.setattr(mp4, "_remux", faulty)
    path, (warning,) = save()
    assert list(output.iterdir()) == [path]
    assert "All its frames are in a_00001_.partial.mp4" in warning
    assert_whole(path, indexed=False)


def test_a_file_that_lacks_frames_is_no_success(
    output: Path, save: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(VideoWriter, "_last_video_packets", lambda self: [])
    with pytest.raises(ValueError, match="of 40 frames can be read back"):
        save(codec="vp9")
    assert [path.name for path in output.iterdir()] == ["a_00001_.partial.mp4"]


@pytest.mark.parametrize("held", [None, ".tmp", ".partial.mp4"])
def test_windows_rules_for_open_files(
    output: Path, save: Any, monkeypatch: pytest.MonkeyPatch, held: str | None
) -> None:
    """No file is renamed or deleted while it is open, here or (`held`) in another program."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*paths: Path, **keywords: Any) -> Any:
            ours = {file.path for file in psutil.Process().open_files()}
            if any(str(path) in ours or (held and path.name.endswith(held)) for path in paths):
                raise PermissionError(errno.EACCES, "in use")
            return method(*paths, **keywords)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    path, warnings = save()
    assert path.name == "a_00001_.mp4"
    assert_whole(path)
    assert len(list(output.iterdir())) == (2 if held else 1)
    assert len(warnings) == (held == ".partial.mp4")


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
    workflow = large_workflow()
    run = server.run(graph, extra_data={"extra_pnginfo": {"workflow": workflow}})

    assert run.outputs["video"]["animated"] == [True]
    assert run.outputs["video"]["warnings"] == []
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
    shown = {"filename": path.name, "subfolder": "cancelled", "type": "output"}
    assert json.dumps(shown) in json.dumps(server.get("/halo/prompts?limit=1"))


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
