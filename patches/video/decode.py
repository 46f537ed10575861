"""Decode a latent into files in ComfyUI's output folder, and keep what a failure leaves."""

import contextlib
import errno
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths
import torch

from .. import records
from ..vae import decode_stream
from .edit import Edit, Editor
from .formats import CODECS, SEQUENCES, VideoSettings
from .grid import takes_stills
from .mp4 import check, indexed_copy, salvage
from .names import portable
from .sequence import SequenceWriter
from .sound import Sound, Warn, brief, sounds_for
from .writer import VideoWriter

_logger = logging.getLogger("halo")


class Saved(NamedTuple):
    name: str
    subfolder: str
    path: Path
    last_frames: torch.Tensor
    #: The folder of a PNG or EXR sequence, of which the file is the preview.
    sequence: Path | None = None


def decode_to_video(
    vae: Any,
    latent: torch.Tensor,
    filename_prefix: str,
    settings: VideoSettings,
    audio: Any = None,
    warn: Warn = _logger.warning,
    edit: Edit = Edit(),  # noqa: B008
    on_saved: Callable[[Saved], object] = lambda saved: None,
) -> list[Saved]:
    """Write a file for each clip. The batch of an image latent counts as the frames of one clip.

    `on_saved` is given each clip as soon as it is finished.
    """
    vae.throw_exception_if_invalid()
    is_stills = latent.ndim == 4 or (takes_stills(vae) and latent.shape[2] == 1)
    clips = (latent,) if is_stills else latent.split(1)
    output = folder_paths.get_output_directory()
    prefix = portable(filename_prefix, output, warn)
    sounds = sounds_for(audio, len(clips), warn)
    sides = [side * vae.spacial_compression_decode() for side in latent.shape[-2:]]
    edit = edit.fitted(vae, *sides)
    height, width = edit.size(*sides)

    files = []
    for clip, sound in zip(clips, sounds, strict=True):
        folder, name, counter, subfolder, _ = folder_paths.get_save_image_path(
            prefix, output, width, height
        )
        stems = (Path(folder, f"{name}_{number:05}_") for number in itertools.count(counter))
        sound = sound and sound.after(edit.trim_start / settings.rate)
        path, last_frames, sequence = _write_clip(vae, clip, stems, settings, sound, warn, edit)
        files.append(Saved(path.name, subfolder, path, last_frames, sequence))
        on_saved(files[-1])
    return files


def _write_clip(
    vae: Any,
    clip: torch.Tensor,
    stems: Iterator[Path],
    settings: VideoSettings,
    sound: Sound | None,
    warn: Warn,
    edit: Edit,
) -> tuple[Path, torch.Tensor, Path | None]:
    for stem in stems:
        try:
            writer, sequence = _writers(stem, settings, sound, warn)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise _write_error(error, stem.parent, "No frame had been written.") from error

    def write(frames: torch.Tensor) -> None:
        if sequence:
            sequence.write(frames)
        writer.write(frames)

    editor = Editor(edit, vae, write, warn)
    try:
        with contextlib.ExitStack() as stopping:
            for stop in (writer.stop, editor.close, *([sequence.stop] if sequence else ())):
                stopping.callback(stop)
            try:
                decode_stream(
                    vae,
                    clip,
                    editor.take,
                    on_start=editor.start,
                    vram_per_pixel=edit.vram_per_pixel,
                    warn=warn,
                )
            except BaseException:  # cancelling is not an Exception
                with contextlib.suppress(Exception):
                    stopping.close()
                raise
        path = _finish(writer, itertools.chain([stem], stems), warn)
        return path, editor.last_frames, sequence.folder if sequence else None
    except BaseException as error:
        outcome = _keep_partial(writer)
        if sequence and sequence.frames:
            outcome = f"{sequence.frames} frames are in {sequence.folder}. The preview: {outcome}"
        _logger.warning("Halo: the video was not finished. %s", outcome)
        _show_partial(writer.path, f"The video was not finished. {outcome}")
        if isinstance(error, OSError):
            raise _write_error(error, stem.parent, outcome) from error
        raise


def _write_error(error: OSError, folder: Path, outcome: str) -> OSError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = f"Free some space in {folder}" if is_full else f"Check that {folder} can be written to"
    worded = OSError(
        f"Could not write the video: {brief(error)}. {advice}, and run the workflow again. "
        + outcome
    )
    worded.errno = error.errno  # given to the constructor, it would lead the text
    return worded


def _show_partial(path: Path, warning: str) -> None:
    if os.path.exists(path):
        folder = Path(os.path.relpath(path.parent, folder_paths.get_output_directory()))
        file = {"filename": path.name, "subfolder": "/".join(folder.parts), "type": "output"}
        records.publish_output({"images": [file], "animated": [True], "warnings": [warning]})


def _writers(
    stem: Path, settings: VideoSettings, sound: Sound | None, warn: Warn
) -> tuple[VideoWriter, SequenceWriter | None]:
    """A sequence has an MP4 beside it, which carries the sound and the rate, and can be played."""
    sequence = None
    if settings.codec in SEQUENCES:
        sequence, settings = SequenceWriter(stem, settings), replace(settings, codec="h264")
    # The file is named partial from the start, so that it is marked even if the process is killed.
    path = Path(f"{stem}.partial.{CODECS[settings.codec].container}")
    try:
        return VideoWriter(path, settings, sound, warn), sequence
    except OSError:
        if sequence:
            sequence.stop()
        raise


def _finish(writer: VideoWriter, stems: Iterator[Path], warn: Warn) -> Path:
    """The partial file is deleted only once a checked copy has its final name."""
    try:
        with indexed_copy(writer.path, writer.contents) as copy:
            final = _publish(copy, stems, writer.path.suffix)
    except Exception as error:
        # The copy takes as much room again, and Save Video would have managed without it.
        check(writer.path, writer.contents)
        suffix = writer.path.suffix
        warn(
            f"The video could not be finished as an ordinary file: {brief(error)}. All its frames "
            f"are in {writer.path.name}, which plays, but which ComfyUI counts as one frame. "
            f"`ffmpeg -i in{suffix} -c copy -movflags use_metadata_tags+faststart out{suffix}` "
            "finishes it."
        )
        return writer.path
    try:
        writer.path.unlink(missing_ok=True)
    except OSError as error:  # on Windows, when someone is already watching it
        warn(f"{writer.path.name} is no longer needed, but could not be deleted: {error.strerror}.")
    return final


def _publish(copy: Path, stems: Iterator[Path], suffix: str) -> Path:
    # Renaming replaces silently, so claim the name first: another program may have taken it.
    for stem in stems:
        with contextlib.suppress(FileExistsError):
            final = Path(f"{stem}{suffix}")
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
        return f"What was written is in {path}, which could not be checked: {brief(error)}"
    # Where there is no room for a copy, the file stays in fragments, and plays as well.
    contents = replace(writer.contents, frames=frames)
    with contextlib.suppress(Exception), indexed_copy(path, contents) as copy:
        copy.replace(path)
    return f"Its first {frames} frames are in {path}"
