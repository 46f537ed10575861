"""Decodes into video files."""

from .decode import decode_to_video
from .names import expand
from .writer import CODECS, VideoSettings

__all__ = [
    "CODECS",
    "VideoSettings",
    "decode_to_video",
    "expand",
]
