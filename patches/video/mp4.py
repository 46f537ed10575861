"""What is done to an MP4 file once its frames are written: salvage it, index it, check it.

A file is written in fragments, so that it can be played wherever it stops. But its header then has
no frame count, and ComfyUI takes it for one frame. So its packets are copied into an ordinary MP4.
"""

import contextlib
import secrets
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

EDITOR_KEYS = ("workflow", "prompt")  #: the metadata from which the editor restores a graph


@dataclass(frozen=True)
class Contents:
    """What a file should hold."""

    frames: int
    rate: Fraction
    metadata: Mapping[str, str]
    container: str = "mp4"  #: or "mov", which has the same boxes


def _boxes(path: Path) -> Iterator[tuple[bytes, int]]:
    """The type of each whole top-level box, and the offset just past it."""
    size, position = path.stat().st_size, 0
    with path.open("rb") as file:
        while len(header := file.read(16)) >= 8:
            length, kind, long_length = struct.unpack(">I4sQ", header.ljust(16, b"\0"))
            length = long_length if length == 1 else length
            position += length
            if length < 8 or position > size:
                return
            yield kind, position
            file.seek(position)


def salvage(path: Path) -> int:
    """Cut an unfinished file back to its last whole fragment, and count the frames it holds."""
    whole = max((stop for kind, stop in _boxes(path) if kind == b"mdat"), default=0)
    if not whole:
        return 0
    # A player that has the file open on Windows can forbid this. It then stops at the torn part.
    with contextlib.suppress(PermissionError), path.open("r+b") as file:
        file.truncate(whole)
    with av.open(str(path)) as container:
        packets = container.demux(video=0)
        return sum(packet.size > 0 and (packet.pos or 0) < whole for packet in packets)


def check(path: Path, contents: Contents) -> None:
    """Raise ValueError unless the file has every frame and the workflow, and starts to decode."""
    with av.open(str(path)) as container:
        for key in EDITOR_KEYS:
            if key in contents.metadata and container.metadata.get(key) != contents.metadata[key]:
                raise ValueError(f"the {key} cannot be read back from the file")
        frames, decoded = 0, False
        for packet in container.demux(video=0):
            frames += packet.size > 0 and not (packet.is_corrupt or packet.is_discard)
            decoded = decoded or bool(packet.decode())
    if frames != contents.frames or not decoded:
        raise ValueError(f"{frames * decoded} of {contents.frames} frames can be read back")


@contextlib.contextmanager
def indexed_copy(fragmented: Path, contents: Contents) -> Iterator[Path]:
    """A checked copy with its index in front, beside the file. It is deleted unless it is moved."""
    copy = fragmented.with_name(f"halo-{secrets.token_hex(4)}.tmp")
    copy.touch(exist_ok=False)
    try:
        _remux(fragmented, copy, contents)
        if [kind for kind, _ in _boxes(copy) if kind in (b"moov", b"mdat")] != [b"moov", b"mdat"]:
            raise ValueError("the file's index is not in front of its frames")
        check(copy, contents)
        yield copy
    finally:
        with contextlib.suppress(OSError):
            copy.unlink()


def _remux(source_path: Path, target_path: Path, contents: Contents) -> None:
    options = {"movflags": "use_metadata_tags+faststart"}
    with (
        av.open(str(source_path)) as source,
        av.open(str(target_path), "w", format=contents.container, options=options) as target,
    ):
        target.metadata.update(contents.metadata)
        streams: list[Any] = []
        stream: Any
        packet: Any
        for stream in source.streams:
            streams.append(target.add_stream_from_template(stream, opaque=True))
            if stream.type == "video":
                streams[-1].codec_context.codec_tag = stream.codec_context.codec_tag
        for packet in source.demux():
            if packet.pts is None or not packet.size:
                continue
            if packet.stream.type == "video":
                packet.duration = round(1 / contents.rate / packet.time_base)
            else:
                # AAC fills up its last packet, which would make the file longer than its frames.
                left = round(contents.frames / contents.rate / packet.time_base) - packet.pts
                if left <= 0:
                    continue
                packet.duration = min(packet.duration or left, left)
            packet.stream = streams[packet.stream.index]
            target.mux(packet)
