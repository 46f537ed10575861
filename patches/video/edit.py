"""What happens to decoded frames before they are written: trimming, and matching a source."""

import itertools
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.execute import read_ahead
from ...kernels_native.util import GIB
from ..memory import ram
from .encode import SEEDVR2_SIDE
from .footage import Footage
from .grid import Unpadded, cropped_for, padded_length
from .pixels import WORKSPACE_PER_PIXEL
from .sound import Warn

#: The memory that each of ComfyUI's methods takes, in bytes for each pixel of a frame.
COLOR_CORRECTIONS = {"lab": 224, "wavelet": 128, "adain": 96, "none": 32}


@dataclass(frozen=True)
class Edit:
    trim_start: int = 0
    trim_end: int = 0
    #: How many of the last frames that are written are also returned.
    last_frames: int = 1
    source: Footage | None = None
    color_correction: str = "lab"
    unpadded: Unpadded = field(default_factory=Unpadded)

    def __post_init__(self) -> None:
        if min(self.trim_start, self.trim_end) < 0 or self.last_frames < 1:
            raise ValueError("trim_start and trim_end must be at least 0, and last_frames 1")
        if self.color_correction not in COLOR_CORRECTIONS:
            raise ValueError(
                f"color_correction is {self.color_correction!r}; "
                f"choose from {', '.join(COLOR_CORRECTIONS)}"
            )

    @property
    def vram_per_pixel(self) -> int:
        return WORKSPACE_PER_PIXEL + (
            COLOR_CORRECTIONS[self.color_correction] if self.source else 0
        )

    def fitted(self, vae: Any, height: int, width: int) -> "Edit":
        """With the source cropped as the VAE crops, where that gives the decoded frames' size."""
        kept = self.source and cropped_for(vae, self.source)
        fits = kept is not None and (kept.height, kept.width) == (height, width)
        return replace(self, source=kept) if fits else self

    def size(self, height: int, width: int) -> tuple[int, int]:
        """What is left of a decoded frame."""
        source = self.source
        if (sides := (source.height, source.width) if source else self.unpadded.sides) is None:
            return height, width
        if source and max(height - source.height, width - source.width) >= SEEDVR2_SIDE:
            raise ValueError(
                f"source is {source.width}x{source.height}, and the frames are {width}x{height}, "
                "so a crop to it would lose part of the picture. Connect the source output of "
                "Halo Encode from Video, which has the size that was encoded."
            )
        return min(height, sides[0]) // 2 * 2, min(width, sides[1]) // 2 * 2


class Editor:
    """Takes one clip's frames in order, and passes on those that are kept."""

    def __init__(self, edit: Edit, vae: Any, write: Callable[[Tensor], None], warn: Warn) -> None:
        self._edit, self._vae, self._write, self._warn = edit, vae, write, warn
        self._seen, self._kept = 0, range(0)
        self._originals: Generator[Tensor, None, None] | None = None
        self.last_frames = torch.empty(0)

    def start(self, total: int) -> None:
        edit, source = self._edit, self._edit.source
        total = min(total, edit.unpadded.frames or total)
        if source is not None:
            # Where the latent does not say how long its clip was, the excess may be padding.
            most = source.count if edit.unpadded.frames else padded_length(self._vae, source.count)
            if not source.count <= total <= most:
                self._warn(
                    f"source has {source.count} frames and the latent {total}, so the video ends "
                    f"after {min(total, source.count)}."
                )
            total, self._originals = (
                min(total, source.count),
                read_ahead(self._source_frames(source)),
            )
        self._kept = range(edit.trim_start, total - edit.trim_end)
        if not self._kept:
            raise ValueError(
                f"trim_start and trim_end take {edit.trim_start} and {edit.trim_end} frames, "
                f"which leaves none of the clip's {total}. Lower them."
            )

    def take(self, frames: Tensor) -> None:
        last = self._kept[-self._edit.last_frames :]
        for index, frame in enumerate(frames, self._seen):
            if index not in self._kept:
                continue
            height, width = self._edit.size(*frame.shape[:2])
            if self._originals is not None:
                frame = _matched(frame, next(self._originals), self._edit.color_correction)
            frame = frame[:height, :width]
            if index == self._kept.start:
                _require_ram(len(last), frame)
            self._write(frame[None])
            if index == last.start:
                self.last_frames = torch.empty(len(last), *frame.shape, device="cpu")
            if index in last:
                self.last_frames[index - last.start] = frame
        self._seen += len(frames)

    def close(self) -> None:
        if self._originals is not None:
            self._originals.close()

    def _source_frames(self, source: Footage) -> Generator[Tensor, None, None]:
        with closing(source.frames(source.has_alpha)) as frames:
            yield from itertools.islice(frames, self._kept.start, self._kept.stop)


def _require_ram(count: int, frame: Tensor) -> None:
    if not ram.can_hold(size := count * frame.nbytes):
        raise MemoryError(
            f"The last {count} frames would take {size / GIB:.1f} GiB, which is more RAM than is "
            "available. Lower last_frames."
        )


def _matched(frame: Tensor, original: Tensor, method: str) -> Tensor:
    """One frame of Post-Process SeedVR2 Output, but alpha is resized with the colours."""
    from comfy.ldm.seedvr import color_fix  # only ComfyUI that has SeedVR2 has it

    frame = frame[: original.shape[0], : original.shape[1], :3]
    if method == "none" and original.shape[-1] == 3:
        return frame
    ours, theirs = (x.to(frame.device)[None].movedim(-1, 1) for x in (frame, original))
    if theirs.shape[2:] != ours.shape[2:]:
        theirs = F.interpolate(theirs, ours.shape[2:], mode="bicubic", antialias=True)
    if method != "none":
        signed = getattr(color_fix, f"{method}_color_transfer")(2 * ours - 1, 2 * theirs[:, :3] - 1)
        frame = signed[0].movedim(0, -1).add_(1).div_(2).clamp_(0, 1)
    if original.shape[-1] == 3:
        return frame
    return torch.cat([frame, theirs[0, 3, ..., None].clamp(0, 1)], -1)
