"""Latent to file against VAE Decode, Create Video and Save Video; and file to latent to file."""

import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import folder_paths
import psutil
import timing
from comfy_api.latest import InputImpl, Types
from halo_support import seeded_latent, seeded_vae, synthetic_clip, worst_frame_psnr
from halo_support.video import read_frames

from comfy_halo.patches import patch_vae, records, video
from comfy_halo.patches.video.writer import VideoWriter

MIB = 2**20
#: CRF 23, which is Save Video's.
SETTINGS = video.VideoSettings(16, "h264", 53, {})


def to_file(folder: Path, stock: Any, width: int, height: int, length: int) -> dict[str, Any]:
    latent = seeded_latent((length + 3) // 4, height // 8, width // 8)
    patched, stocks_file = patch_vae(stock), folder / "stock.mp4"

    def theirs() -> None:
        parts = Types.VideoComponents(stock.decode(latent)[0], Fraction(16))
        InputImpl.VideoFromComponents(parts).save_to(str(stocks_file))

    def ours() -> Path:
        return video.decode_to_video(patched, latent, "halo", SETTINGS)[0].path

    def times(work: Callable[[], Any], repeats: int) -> list[float]:
        return [round(timing.timed(work)[0], 3) for _ in range(repeats)]

    frames, halos_file = stock.decode(latent)[0], ours()  # which also warms both
    stock_times, halo_times = times(theirs, 2), times(ours, 3)
    stock_seconds, halo_seconds = min(stock_times), statistics.median(halo_times)
    row = {
        "case": f"wan21 {width}x{height}x{length} to h264 at CRF 23",
        "cores": psutil.cpu_count(),
        "stock_seconds": stock_seconds,
        "halo_seconds": halo_seconds,
        "speedup": round(stock_seconds / halo_seconds, 2),
        "all_stock_seconds": stock_times,
        "all_halo_seconds": halo_times,
        "halo_decode_alone_seconds": min(times(lambda: patched.decode(latent), 2)),
    }
    for name, path in (("stock", stocks_file), ("halo", halos_file)):
        row[f"{name}_file_mib"] = round(path.stat().st_size / MIB, 2)
        row[f"{name}_worst_frame_psnr"] = round(worst_frame_psnr(read_frames(path), frames), 2)
    return row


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
        # First, so that the other's freed frames do not hide growth.
        seedvr2 = seeded_vae("seedvr2", drawn_on="cuda")
        yield from file_to_file(Path(name), seedvr2, 448, 256, (81, 501, 2001))
        yield to_file(Path(name), seeded_vae("wan21", drawn_on="cuda"), 1280, 720, 81)
