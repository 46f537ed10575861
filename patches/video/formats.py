"""The formats that a clip can be saved in, and the encoders that write them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import av

from .mp4 import EDITOR_KEYS
from .sound import Warn, brief


@dataclass(frozen=True)
class Codec:
    encoder: str
    pixel_format: str
    crf: tuple[int, int] | None = None  #: at quality 0 and at 100
    options: Mapping[str, str] = field(default_factory=dict)
    tag: str | None = None
    least_side: int = 2
    container: str = "mp4"
    sound: str = "aac"
    alpha_format: str | None = None  #: for frames that have alpha
    nvenc: str | None = None
    crf_option: str = "crf"

    def options_at(self, quality: int) -> dict[str, str]:
        if self.crf is None:
            return dict(self.options)
        worst, best = self.crf
        return {**self.options, self.crf_option: str(round(worst + (best - worst) * quality / 100))}

    def format_for(self, channels: int) -> str:
        return (channels == 4 and self.alpha_format) or self.pixel_format


# Both keep colours true at a sharp cut. From preset 8 on, SVT-AV1 makes its mode decisions in 8
# bits, and 10-bit colours miss by more the lower the CRF. (hbd-mds mends that too, but can crash
# the process.) Its temporal filter blends neighbouring frames that differ only in hue.
_SVT_OPTIONS = {"preset": "7", "svtav1-params": "enable-tf=0"}
# The same PSNR and size as x264's default, in a fifth less time. Faster presets lose detail.
_X264_OPTIONS = {"preset": "fast"}
_X265_OPTIONS = {"x265-params": "log-level=error"}
_NVENC_OPTIONS = {"preset": "p5", "rc": "vbr", "b": "0"}

MP4_CODECS = {
    "h264": Codec("libx264", "yuv420p", (40, 8), _X264_OPTIONS, nvenc="h264_nvenc"),
    # Apple's players take HEVC only under the hvc1 tag.
    "h265": Codec(
        "libx265", "yuv420p10le", (42, 10), _X265_OPTIONS, "hvc1", 16, nvenc="hevc_nvenc"
    ),
    "vp9": Codec("libvpx-vp9", "yuv420p", (55, 10), {"b": "0", "cpu-used": "4", "row-mt": "1"}),
    # SVT-AV1 accepts smaller frames, but can then corrupt the heap.
    "av1": Codec("libsvtav1", "yuv420p10le", (55, 10), _SVT_OPTIONS, None, 16, nvenc="av1_nvenc"),
}


def _master(
    container: str, encoder: str, pixel_format: str, alpha_format: str | None, **options: str
) -> Codec:
    codec = Codec(encoder, pixel_format, None, options, alpha_format=alpha_format)
    return replace(codec, container=container, sound="pcm_s24le", least_side=16)


MASTER_CODECS = {
    "prores_422_hq": _master("mov", "prores_ks", "yuv422p10le", None, profile="hq", vendor="apl0"),
    "prores_4444": _master(
        "mov", "prores_ks", "yuv444p10le", "yuva444p10le", profile="4444", vendor="apl0"
    ),
    # QuickTime has no tag for it. In Matroska, ComfyUI counts one frame and finds no workflow.
    "ffv1": _master("mp4", "ffv1", "gbrp16le", "gbrap16le", level="3", g="1"),
}

SEQUENCES = {
    "png_sequence": Codec(
        "png", "rgb48be", None, {"compression_level": "3", "pred": "up"}, alpha_format="rgba64be"
    ),
    "exr_sequence": Codec(
        "exr",
        "gbrpf32le",
        None,
        {"format": "half", "compression": "zip16"},
        alpha_format="gbrapf32le",
    ),
}

FILE_CODECS = MP4_CODECS | MASTER_CODECS
CODECS = FILE_CODECS | SEQUENCES
ENCODERS = ("cpu", "nvenc")


@dataclass(frozen=True)
class VideoSettings:
    fps: float
    codec: str
    quality: int
    metadata: Mapping[str, Any]  #: each value is stored as JSON, as ComfyUI's Save Video does
    encoder: str = "cpu"

    def __post_init__(self) -> None:
        if self.codec not in CODECS:
            raise ValueError(f"codec is {self.codec!r}; choose from {', '.join(CODECS)}")
        if self.encoder not in ENCODERS:
            raise ValueError(f"encoder is {self.encoder!r}; choose from {', '.join(ENCODERS)}")
        if (encoder := CODECS[self.codec].encoder) not in av.codecs_available:
            raise ValueError(
                f"codec {self.codec} needs {encoder}, which this PyAV was built without. "
                "Choose another codec, or install PyAV's own wheel with pip."
            )
        # A linked rate can pass the widget's limit: slow motion often averages just over 240.
        most = 240 if self.codec == "av1" else 1000
        if not 0.01 <= self.fps <= most:
            raise ValueError(f"fps is {self.fps}, but must be from 0.01 to {most} for {self.codec}")
        if not 0 <= self.quality <= 100:
            raise ValueError(f"quality is {self.quality}, but must be from 0 to 100")

    @property
    def rate(self) -> Fraction:
        return Fraction(self.fps).limit_denominator(1001)

    def tags(self) -> dict[str, str]:
        # The JSON is ASCII, so that NUL and lone surrogates get through FFmpeg's C strings.
        # Its keys ignore case and the last one wins, so the editor's go after other nodes'.
        entries = sorted(self.metadata.items(), key=lambda entry: entry[0] in EDITOR_KEYS)
        return {
            str(key).encode(errors="backslashreplace").decode(): json.dumps(value, default=str)
            for key, value in entries
        }


def codec_for(settings: VideoSettings, width: int, height: int, warn: Warn) -> Codec:
    """With NVENC if that was asked for and opens at this size."""
    codec = CODECS[settings.codec]
    if codec.encoder == "ffv1" and min(width, height) >= 256:
        # Its threads take a slice each, and it cuts only four by itself.
        codec = replace(codec, options={**codec.options, "slices": "24"})
    if settings.encoder == "cpu":
        return codec
    if codec.nvenc is None:
        warn(f"NVENC has no {settings.codec}, so the CPU encoded the video.")
        return codec
    pixel_format = "p010le" if codec.pixel_format.endswith("10le") else codec.pixel_format
    on_card = replace(
        codec,
        encoder=codec.nvenc,
        pixel_format=pixel_format,
        options=_NVENC_OPTIONS,
        crf_option="cq",
    )
    try:
        trial: Any = av.CodecContext.create(on_card.encoder, "w")
        trial.width, trial.height, trial.pix_fmt = width, height, pixel_format
        trial.time_base, trial.options = 1 / settings.rate, on_card.options_at(settings.quality)
        trial.open()
    except (av.FFmpegError, ValueError) as error:
        warn(
            f"NVENC could not be opened for {settings.codec} at {width}x{height}, so the CPU "
            f"encoded the video. The card, its driver or PyAV may lack it: {brief(error)}"
        )
        return codec
    return on_card
