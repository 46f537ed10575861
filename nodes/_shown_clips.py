"""What Halo Decode to Video tells the editor and /history of the clips that it has saved."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from comfy_api.latest import io, ui

from ..patches import records
from ..patches.video import Saved

#: Under a key that ComfyUI does not know, Assets counts a file only if it has such a format.
_FRAME = {"format": "video/x-frame"}


class ShownClips(ui.PreviewVideo):
    """Has every key, even an empty one: ComfyUI joins the outputs of a list by the first's keys."""

    def __init__(self, clips: Sequence[Saved], warnings: Sequence[str] = ()) -> None:
        super().__init__([_video(clip) for clip in clips])
        self._clips, self._warnings = clips, list(warnings)

    def as_dict(self) -> dict[str, Any]:
        folders = {
            PurePath(clip.subfolder, clip.sequence.name).as_posix(): clip.sequence
            for clip in self._clips
            if clip.sequence
        }
        frames = [
            ui.SavedResult(path.name, subfolder, io.FolderType.output) | _FRAME
            for subfolder, folder in folders.items()
            for path in sorted(folder.iterdir())
        ]
        listed = {"folders": list(folders), "frames": frames, "warnings": self._warnings}
        return super().as_dict() | listed


def show_early(clip: Saved) -> None:
    """Keep a finished clip for the editor, in case a later one of the batch is cancelled."""
    records.publish_output(ShownClips([clip]).as_dict())


def _video(clip: Saved) -> ui.SavedResult:
    shown = ui.SavedResult(clip.name, clip.subfolder, io.FolderType.output)
    if clip.sequence:  # Assets shows this name, and gives it to a download
        shown["display_name"] = f"Lossy preview of {clip.sequence.name}{clip.path.suffix}"
    return shown
