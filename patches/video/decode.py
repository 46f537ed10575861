"""Decode a latent into files in ComfyUI's output folder, and keep what a failure leaves."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths
import torch

from ..vae import decode_stream
from .mp4 import check, indexed_copy, salvage
from .names import portable
from .sound import Sound, Warn, sounds_for
from .writer import VideoSettings, VideoWriter

_logger = logging.getLogger("halo")


def decode_to_video(
    vae: Any,
    latent: torch.Tensor,
    filename_prefix: str,
    settings: VideoSettings,
    audio: Any = None,
    warn: Warn = _logger.warning,
) -> list[tuple[str, str]]:
    """Write a file for each clip, and return each one's name and subfolder.

    The batch of an image latent counts as the frames of one clip.
    """
    vae.throw_exception_if_invalid()
    clips = latent.split(1) if latent.ndim == 5 else (latent,)
    output = folder_paths.get_output_directory()
    prefix = portable(filename_prefix, output, warn)
    sounds = sounds_for(audio, len(clips), warn)
    height, width = (side * vae.spacial_compression_decode() for side in latent.shape[-2:])

    files = []
    for clip, sound in zip(clips, sounds, strict=True):
        folder, name, counter, subfolder, _ = folder_paths.get_save_image_path(
            prefix, output, width, height
        )
        stems = (Path(folder, f"{name}_{number:05}_") for number in itertools.count(counter))
        files.append((_write_clip(vae, clip, stems, settings, sound, warn).name, subfolder))
    return files


def _write_clip(
    vae: Any,
    clip: torch.Tensor,
    stems: Iterator[Path],
    settings: VideoSettings,
    sound: Sound | None,
    warn: Warn,
) -> Path:
    # The file is named partial from the start, so that it is marked even if the process is killed.
    for stem in stems:
        with contextlib.suppress(FileExistsError):
            writer = VideoWriter(Path(f"{stem}.partial.mp4"), settings, sound, warn)
            break
    try:
        try:
            decode_stream(vae, clip, writer.write)
        except BaseException:  # cancelling is not an Exception
            with contextlib.suppress(Exception):
                writer.stop()
            raise
        writer.stop()
        return _finish(writer, itertools.chain([stem], stems), warn)
    except BaseException as error:
        outcome = _keep_partial(writer)
        _logger.warning("Halo: the video was not finished. %s", outcome)
        if isinstance(error, OSError):
            raise OSError(error.errno, f"Could not write the video: {error}. {outcome}") from error
        raise


def _finish(writer: VideoWriter, stems: Iterator[Path], warn: Warn) -> Path:
    """The partial file is deleted only once a checked copy has its final name."""
    try:
        with indexed_copy(writer.path, writer.contents) as copy:
            final = _publish(copy, stems)
    except Exception as error:
        # The copy takes as much room again, and Save Video would have managed without it.
        check(writer.path, writer.contents)
        warn(
            f"The video could not be finished as an ordinary MP4: {error}. All its frames are in "
            f"{writer.path.name}, which plays, but which ComfyUI counts as one frame. "
            "`ffmpeg -i in.mp4 -c copy -movflags use_metadata_tags+faststart out.mp4` finishes it."
        )
        return writer.path
    try:
        writer.path.unlink(missing_ok=True)
    except OSError as error:  # on Windows, when someone is already watching it
        warn(f"{writer.path.name} is no longer needed, but could not be deleted: {error.strerror}.")
    return final


def _publish(copy: Path, stems: Iterator[Path]) -> Path:
    # Renaming replaces silently, so claim the name first: another program may have taken it.
    for stem in stems:
        with contextlib.suppress(FileExistsError):
            final = Path(f"{stem}.mp4")
            final.touch(exist_ok=False)
            break
    try:
        try:
            copy.replace(final)
        except PermissionError:  # Windows does not rename a file that a virus scanner has open
            shutil.copyfile(copy, final)
    except BaseException:
        final.unlink()
        raise
    return final


def _keep_partial(writer: VideoWriter) -> str:
    """Never raises, which would hide the failure that led here."""
    path = writer.path
    try:
        if not (frames := salvage(path)):
            path.unlink()
            return "No frame had been written."
    except Exception as error:
        return f"What was written is in {path}, which could not be checked: {error}"
    # Where there is no room for a copy, the file stays in fragments, and plays as well.
    contents = replace(writer.contents, frames=frames)
    with contextlib.suppress(Exception), indexed_copy(path, contents) as copy:
        copy.replace(path)
    return f"Its first {frames} frames are in {path}"
