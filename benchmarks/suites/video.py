"""Latent to file against VAE Decode, Create Video and Save Video."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import folder_paths
import psutil
import timing
from comfy_api.latest import InputImpl, Types
from halo_support import seeded_latent, seeded_vae, worst_frame_psnr
from halo_support.video import read_frames

from comfy_halo.patches import patch_vae, video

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


def run() -> Iterator[dict[str, Any]]:
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(folder_paths, "output_directory", name),
    ):
        yield to_file(Path(name), seeded_vae("wan21", drawn_on="cuda"), 1280, 720, 81)
