"""Writing and reading video files."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import av
import numpy as np
import pytest
import torch

from .host import comfyui_path


def ffmpeg(options: str, target: Path | str = "-") -> bytes:
    """Runs the program, which makes test files and says what a player shows of them."""
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    command = ["ffmpeg", "-nostdin", "-v", "fatal", "-y", *options.split(), str(target)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def shown(path: Path, height: int, width: int, filters: str = "null", before: str = "") -> Any:
    """The RGBA frames that ffmpeg shows of a file."""
    data = ffmpeg(f"{before} -i {path} -vf {filters} -vsync passthrough -pix_fmt rgba -f rawvideo")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, height, width, 4) / 255


def footage_from(path: Path, warn: Any, first: int = 0, count: int = 0, **trim: float) -> Any:
    from comfy_api.latest import InputImpl

    from comfy_halo.patches.video import footage_of

    return footage_of(InputImpl.VideoFromFile(str(path), **trim), warn, first, count)


def read_frames(path: Path) -> torch.Tensor:
    """Decode as a player does, by the colour tags in the file."""
    with av.open(str(path)) as container:
        # RGB has no matrix, but PyAV 16 heeds the file's only if it is asked for another.
        rgb = {"format": "gbrpf32le", "dst_colorspace": "ITU601"}
        frames = [frame.to_ndarray(**rgb) for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).clamp(0, 1)


def write(path: Path, clip: torch.Tensor, settings: Any, *sound_and_warn: Any) -> None:
    from comfy_halo.patches.video.writer import VideoWriter

    writer = VideoWriter(path, settings, *sound_and_warn)
    for frames in clip.split(4):
        writer.write(frames)
    writer.close()


def luma(frames: torch.Tensor) -> torch.Tensor:
    """Seeded weights decode to coloured noise, of which 4:2:0 keeps only this."""
    return frames @ torch.tensor([[0.2126], [0.7152], [0.0722]])


def large_workflow(padding: int = 0) -> dict[str, Any]:
    """The largest of ComfyUI's blueprints, with a note in several scripts and broken Unicode."""
    path = max((comfyui_path() / "blueprints").glob("*.json"), key=lambda p: p.stat().st_size)
    note = 'naïve 雪 مرحبا 🎬 \ud83c \0 \\ " </script>' + "x" * padding
    return json.loads(path.read_text(encoding="utf-8")) | {"note": note}
