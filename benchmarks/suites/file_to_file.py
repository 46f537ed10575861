"""File to latent to file with the SeedVR2 VAE: RAM and time at three lengths."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import folder_paths
import psutil
import timing
from comfy_api.latest import InputImpl
from halo_support import seeded_vae, synthetic_clip

from comfy_halo.patches import patch_vae, records, video
from comfy_halo.patches.video.writer import VideoWriter

MIB = 2**20
SETTINGS = video.VideoSettings(16, "h264", 53, {})


def _with_peak_ram(work: Callable[[], Any]) -> tuple[float, int, Any]:
    process, done, used = psutil.Process(), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.02):
            used.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds, result = timing.timed(work)
    finally:
        done.set()
        watcher.join()
    return seconds, max(used), result


def file_to_file(
    folder: Path, stock: Any, width: int, height: int, lengths: tuple[int, ...]
) -> Iterator[dict[str, Any]]:
    vae, path = patch_vae(stock), folder / "source.mp4"
    writer, piece = VideoWriter(path, SETTINGS), synthetic_clip(20, height, width).to(stock.device)
    for _ in range(max(lengths) // len(piece) + 1):
        writer.write(piece)
    writer.close()

    def round_trip(frames: int) -> dict[str, Any]:
        warnings: list[str] = []
        source = video.footage_of(InputImpl.VideoFromFile(str(path)), warnings.append, 0, frames)
        seconds, latent = timing.timed(
            partial(video.encode_from_video, vae, source, warnings.append)
        )
        edit = video.Edit(source=source)
        (saved,) = video.decode_to_video(vae, latent, "long", SETTINGS, None, warnings.append, edit)
        return {
            "encode_seconds": round(seconds, 2),
            "frames_written": InputImpl.VideoFromFile(str(saved.path)).get_frame_count(),
            "latent_mib": round(latent.nbytes / MIB, 1),
            "plan": records.latest()["plan"],
            "warnings": warnings,
        }

    round_trip(lengths[0] - 4)  # compiles the kernels
    for frames in lengths:
        seconds, peak, figures = _with_peak_ram(partial(round_trip, frames))
        yield {
            "case": f"seedvr2 {width}x{height}x{frames}, file to file, with lab",
            "frames": frames,
            "seconds": round(seconds, 2),
            "milliseconds_a_frame": round(1000 * seconds / frames, 2),
            "peak_ram_mib": peak // MIB,
            "frames_mib": frames * width * height * 12 // MIB,
            **figures,
        }


def run() -> Iterator[dict[str, Any]]:
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(folder_paths, "output_directory", name),
    ):
        seedvr2 = seeded_vae("seedvr2", drawn_on="cuda")
        yield from file_to_file(Path(name), seedvr2, 448, 256, (81, 501, 2001))
