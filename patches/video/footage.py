"""A span of any VIDEO at any size, whose frames are made only when they are read."""

import itertools
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import comfy.utils
import torch
from comfy_api.latest import Input, InputImpl, Types
from torch import Tensor

from .reading import Media, VideoFile
from .sound import Warn

UPSCALE_METHODS = ("nearest-exact", "bilinear", "area", "bicubic", "lanczos")
_LONGEST_SIDE = 16384


class _Stored(NamedTuple):
    """Frames whose pixels are not square, and the unrounded size that they are shown at.

    A resize starts from these, so that it resamples and rounds only once.
    """

    frames: Callable[[bool], Generator[Tensor, None, None]]
    height: Fraction | int
    width: Fraction | int


@dataclass(frozen=True, eq=False)
class Footage(Input.Video):
    """Halo's nodes stream it. To any other node it is a VIDEO, and is then read whole."""

    count: int
    height: int
    width: int
    has_alpha: bool
    rate: Fraction
    audio: dict[str, Any] | None
    #: Told whether to add alpha, it gives float32 ``[H, W, C]`` from the first frame on.
    frames: Callable[[bool], Generator[Tensor, None, None]]
    bit_depth: int = 8
    stored: _Stored | None = None

    def resized(self, width: int, height: int, scale_by: float, method: str) -> "Footage":
        """As Upscale Image where a side is given, and else as Upscale Image By."""
        if method not in UPSCALE_METHODS:
            raise ValueError(f"upscale_method is {method!r}; choose from {UPSCALE_METHODS}")
        whole = self.stored or _Stored(self.frames, self.height, self.width)
        if not width and not height:
            if scale_by == 1:
                return self
            width, height = round(whole.width * scale_by), round(whole.height * scale_by)
        else:
            width = width or max(round(whole.width * height / whole.height), 1)
            height = height or max(round(whole.height * width / whole.width), 1)
        if min(width, height) < 1 or max(width, height) > _LONGEST_SIDE:
            raise ValueError(
                f"The frames would be {width}x{height}; a side must be from 1 to {_LONGEST_SIDE}. "
                "Change scale_by, width or height."
            )

        def scaled(planes: Tensor) -> Tensor:
            planes = planes[None].movedim(-1, 1)
            planes = comfy.utils.common_upscale(planes, width, height, method, "disabled")
            return planes.reshape(-1, height, width).movedim(0, -1)

        def frames(alpha: bool) -> Generator[Tensor, None, None]:
            with closing(whole.frames(alpha)) as originals:
                for frame in originals:
                    # Apart, because lanczos would weight the colours by their alpha.
                    yield torch.cat([scaled(part) for part in frame.split(3, -1)], -1)

        return replace(self, height=height, width=width, frames=frames, stored=None)

    def cropped(self, top: int, left: int, height: int, width: int) -> "Footage":
        if (height, width) == (self.height, self.width):
            return self

        def frames(alpha: bool) -> Generator[Tensor, None, None]:
            with closing(self.frames(alpha)) as originals:
                yield from (frame[top : top + height, left : left + width] for frame in originals)

        return replace(self, height=height, width=width, frames=frames, stored=None)

    def get_components(self) -> Any:
        clip = torch.empty(self.count, self.height, self.width, 3 + self.has_alpha)
        for place, frame in zip(clip, self.frames(self.has_alpha), strict=True):
            place.copy_(frame)
        alpha = clip[..., 3:] if self.has_alpha else None
        return Types.VideoComponents(clip[..., :3], self.rate, self.audio, alpha=alpha)

    def save_to(self, *arguments: Any, **keywords: Any) -> Any:
        whole = InputImpl.VideoFromComponents(self.get_components(), self.bit_depth)
        return whole.save_to(*arguments, **keywords)

    def as_trimmed(
        self,
        start_time: float | None = None,
        duration: float | None = None,
        strict_duration: bool = False,
    ) -> "Footage | None":
        """A negative start counts from the end, and a duration of 0 is all the rest."""
        length, start = self.get_duration(), start_time or 0
        start = max(length + start, 0) if start < 0 else start
        end = start + duration if duration else length
        first, stop = (math.ceil(time * self.rate - 1e-6) for time in (start, end))
        if first >= min(stop, self.count) or (strict_duration and stop > self.count):
            return None
        return _span(self, first, stop - first)

    def get_dimensions(self) -> tuple[int, int]:
        return self.width, self.height

    def get_bit_depth(self) -> int:
        return self.bit_depth

    def get_frame_count(self) -> int:
        return self.count

    def get_frame_rate(self) -> Fraction:
        return self.rate

    def get_duration(self) -> float:
        return float(self.count / self.rate)


def footage_of(
    video: Any, warn: Warn, first: int = 0, count: int = 0, sound: bool = True
) -> Footage:
    """`count` frames from `first` on. A count of 0 is all the rest."""
    if first < 0 or count < 0:
        raise ValueError(f"start_frame is {first} and frame_count {count}; neither may be negative")
    footage = video if isinstance(video, Footage) else None
    if type(video) is InputImpl.VideoFromFile:
        media = Media(video.get_stream_source())
        if _is_as_stored(video, media):
            file = VideoFile(media, *video.get_active_trim_window())
            return _checked(_from_file(file, first, count, sound, warn), count, warn)
    if footage is None and not isinstance(video, InputImpl.VideoFromComponents):
        warn("This video is not a plain file, so ComfyUI reads all of it into RAM.")
    return _checked(_span(footage or _in_ram(video), first, count), count, warn)


def _from_file(file: VideoFile, first: int, count: int, sound: bool, warn: Warn) -> Footage:
    span, is_swapped = file.survey(first, count, warn), file.orientation.is_swapped
    audio, frames = file.audio(span, warn) if sound else None, partial(file.frames, span)
    height, width, has_alpha, bits = span.form
    sides = (width, height) if is_swapped else (height, width)
    footage = Footage(span.stop - span.first, *sides, has_alpha, file.rate, audio, frames, bits)
    exact = width * file.pixel_aspect  # as in FFmpeg's player, the stored height is kept
    if abs(exact - width) < 1:
        return footage
    even = max(round(exact / 2), 1) * 2
    across, down = (height, even) if is_swapped else (even, height)
    stored = _Stored(frames, exact, height) if is_swapped else _Stored(frames, height, exact)
    return replace(footage.resized(across, down, 1, "bicubic"), stored=stored)


def _is_as_stored(video: Any, media: Media) -> bool:
    """Otherwise ComfyUI does more to the frames than read them, such as a crop."""
    try:
        return media.stored_size is None or media.stored_size == tuple(video.get_dimensions())
    except UnicodeDecodeError:  # ComfyUI cannot open a file whose title is not in UTF-8
        return True


def _checked(footage: Footage, count: int, warn: Warn) -> Footage:
    if footage.count < count:
        warn(f"frame_count is {count}, but the video ends after {footage.count} of them.")
    return footage


def _in_ram(video: Any) -> Footage:
    parts = video.get_components()
    images, alphas = parts.images, parts.alpha

    def frames(alpha: bool) -> Generator[Tensor, None, None]:
        for index, image in enumerate(images):
            if alpha and alphas is not None:
                image = torch.cat([image[..., :3], alphas[index].view(*image.shape[:2], 1)], -1)
            yield image[..., : 3 + alpha].to("cpu", torch.float32)

    count, height, width, channels = images.shape
    has_alpha = alphas is not None or channels == 4
    rate, bits = Fraction(parts.frame_rate), video.get_bit_depth()
    return Footage(count, height, width, has_alpha, rate, parts.audio, frames, bits)


def _span(whole: Footage, first: int, count: int) -> Footage:
    if first >= whole.count:
        raise ValueError(
            f"start_frame is {first}, but the video has only {whole.count} frames. Lower it."
        )
    stop, audio = min(first + (count or whole.count), whole.count), whole.audio
    if (first, stop) == (0, whole.count):
        return whole
    if audio is not None:
        begin, end = (int(frame / whole.rate * audio["sample_rate"]) for frame in (first, stop))
        waveform = audio["waveform"][..., begin : end if stop < whole.count else None]
        audio = {"waveform": waveform, "sample_rate": audio["sample_rate"]}

    def frames(alpha: bool) -> Generator[Tensor, None, None]:
        with closing(whole.frames(alpha)) as all_frames:
            yield from itertools.islice(all_frames, first, stop)

    return replace(whole, count=stop - first, audio=audio, frames=frames, stored=None)
