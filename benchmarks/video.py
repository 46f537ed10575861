"""Latent to file against VAE Decode, Create Video and Save Video; and file to latent to file."""

import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import folder_paths
import psutil
import timing
import torch
from comfy_api.latest import InputImpl, Types
from halo_support import seeded_latent, seeded_vae, synthetic_clip, worst_frame_psnr
from halo_support.video import read_frames

from comfy_halo.patches import patch_vae, records, video
from comfy_halo.patches.video.writer import VideoWriter

MIB = 2**20
#: CRF 23, which is Save Video's.
SETTINGS = video.VideoSettings(16, "h264", 53, {})
LONG_WIDTH, LONG_HEIGHT, LENGTHS = 448, 256, (81, 501, 2001)


def to_file(folder: Path, repeats: int = 3) -> dict[str, Any]:
    stock, latent = seeded_vae("wan21", drawn_on="cuda"), seeded_latent(21, 90, 160)
    patched, stocks_file = patch_vae(stock), folder / "stock.mp4"

    def theirs() -> torch.Tensor:
        frames = stock.decode(latent)[0]
        parts = Types.VideoComponents(frames, Fraction(16))
        InputImpl.VideoFromComponents(parts).save_to(str(stocks_file))
        return frames

    def ours() -> Path:
        return video.decode_to_video(patched, latent, "halo", SETTINGS)[0].path

    def median(work: Callable[[], Any]) -> tuple[float, Any]:
        result = work()
        return statistics.median(timing.timed(work)[0] for _ in range(repeats)), result

    (stock_seconds, frames), (halo_seconds, halos_file) = median(theirs), median(ours)
    row = {
        "case": "wan21 1280x720x81 to h264 at CRF 23",
        "cores": psutil.cpu_count(),
        "stock_seconds": round(stock_seconds, 3),
        "halo_seconds": round(halo_seconds, 3),
        "speedup": round(stock_seconds / halo_seconds, 2),
        "halo_decode_alone_seconds": round(median(lambda: patched.decode(latent))[0], 3),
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


def file_to_file(folder: Path, lengths: tuple[int, ...] = LENGTHS) -> Iterator[dict[str, Any]]:
    vae, path = patch_vae(seeded_vae("seedvr2", drawn_on="cuda")), folder / "source.mp4"
    writer, piece = VideoWriter(path, SETTINGS), synthetic_clip(20, LONG_HEIGHT, LONG_WIDTH)
    for _ in range(max(lengths) // len(piece) + 1):
        writer.write(piece)
    writer.close()

    def round_trip(frames: int) -> tuple[int, list[str]]:
        warnings: list[str] = []
        source = video.footage_of(InputImpl.VideoFromFile(str(path)), warnings.append, 0, frames)
        latent = video.encode_from_video(vae, source, warnings.append)
        edit = video.Edit(source=source)
        video.decode_to_video(vae, latent, "long", SETTINGS, None, warnings.append, edit)
        return latent.nbytes, warnings

    round_trip(lengths[0])
    for frames in lengths:
        seconds, peak, (latent_bytes, warnings) = _with_peak_ram(lambda n=frames: round_trip(n))
        yield {
            "case": f"seedvr2 {LONG_WIDTH}x{LONG_HEIGHT}x{frames}, file to file, with lab",
            "seconds": round(seconds, 2),
            "milliseconds_a_frame": round(1000 * seconds / frames, 2),
            "peak_ram_mib": peak // MIB,
            "latent_mib": round(latent_bytes / MIB, 1),
            "frames_mib": frames * LONG_WIDTH * LONG_HEIGHT * 12 // MIB,
            "plan": records.latest()["plan"],
            "warnings": warnings,
        }


def run() -> Iterator[dict[str, Any]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(folder_paths, "output_directory", folder),
    ):
        # First, so that the other's freed frames do not hide growth.
        yield from file_to_file(Path(folder))
        yield to_file(Path(folder))
