"""Decode a latent into files in ComfyUI's output folder, and keep what a failure leaves."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import folder_paths
import torch

from ._vae import decode_stream
from ._video_writer import Sound, VideoSettings, VideoWriter, salvage

_logger = logging.getLogger("halo")


def decode_to_video(
    vae: Any,
    latent: torch.Tensor,
    filename_prefix: str,
    settings: VideoSettings,
    audio: dict[str, Any] | None = None,
) -> list[tuple[str, str]]:
    """Write a file for each clip, and return each one's name and subfolder.

    The batch of an image latent counts as the frames of one clip.
    """
    vae.throw_exception_if_invalid()
    clips = latent.split(1) if latent.ndim == 5 else (latent,)
    sounds = _sounds(audio, len(clips))
    height, width = (side * vae.spacial_compression_decode() for side in latent.shape[-2:])

    files = []
    for clip, sound in zip(clips, sounds, strict=True):
        folder, name, counter, subfolder, _ = folder_paths.get_save_image_path(
            filename_prefix, folder_paths.get_output_directory(), width, height
        )
        stems = (Path(folder, f"{name}_{number:05}_") for number in itertools.count(counter))
        files.append((_write_clip(vae, clip, stems, settings, sound).name, subfolder))
    return files


def _sounds(audio: dict[str, Any] | None, clips: int) -> list[Sound | None]:
    if audio is None:
        return [None] * clips
    waveform = audio["waveform"]
    if waveform.ndim != 3 or len(waveform) not in (1, clips):
        raise ValueError(
            f"audio has the shape {tuple(waveform.shape)}: expected [tracks, channels, samples], "
            f"with one track for all {clips} clip(s) or one for each"
        )
    return [Sound(track, int(audio["sample_rate"])) for track in waveform.expand(clips, -1, -1)]


def _write_clip(
    vae: Any,
    clip: torch.Tensor,
    stems: Iterator[Path],
    settings: VideoSettings,
    sound: Sound | None,
) -> Path:
    # The file is named partial from the start, so that it is marked even if the process is killed.
    for stem in stems:
        with contextlib.suppress(FileExistsError):
            writer = VideoWriter(Path(f"{stem}.partial.mp4"), settings, sound)
            break
    try:
        try:
            decode_stream(vae, clip, writer.write)
        except BaseException:  # cancelling is not an Exception
            with contextlib.suppress(Exception):
                writer.close()
            raise
        writer.close()
    except BaseException as error:
        outcome = _keep_partial(writer.path)
        _logger.warning("Halo: the video was not finished. %s", outcome)
        if isinstance(error, OSError):
            raise OSError(error.errno, f"Could not write the video: {error}. {outcome}") from error
        raise

    # Renaming replaces silently, so claim the name first: another program may have taken it.
    while True:
        with contextlib.suppress(FileExistsError):
            final = Path(f"{stem}.mp4")
            final.touch(exist_ok=False)
            return writer.path.replace(final)
        stem = next(stems)


def _keep_partial(path: Path) -> str:
    if frames := salvage(path):
        return f"Its first {frames} frames are in {path}"
    path.unlink()
    return "No frame had been written."
