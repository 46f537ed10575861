"""Reads a video file's frames and sound as a player shows them."""

from .container import Media
from .reader import VideoFile

__all__ = ["Media", "VideoFile"]
