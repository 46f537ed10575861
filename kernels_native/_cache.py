"""Compiled kernels and small findings, kept between runs outside the pack's folder.

The cache only ever saves time. An entry is renamed into place whole and starts with a checksum,
so servers can share the folder, a damaged entry is a miss, and a failed write is a warning.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from . import _sources
from ._variants import VARIANTS

_log = logging.getLogger("halo")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_unwritable: set[Path] = set()
#: Findings that could not be written, so that they last at least as long as the process.
_unsaved: dict[tuple[Path, str], bytes] = {}


def directory() -> Path:
    """``HALO_KERNEL_CACHE``, or else a folder in the user's cache."""
    if chosen := os.environ.get("HALO_KERNEL_CACHE"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    # Unlike Path.home(), expanduser does not raise for a container's user who has no home.
    return Path(base or os.path.expanduser("~/.cache")) / "comfyui-halo" / "kernels"


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.bin"


def read(key: str) -> bytes | None:
    """The bytes written under ``key``, or None if they are missing or damaged."""
    path = _path(key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    payload = entry[_CHECKSUM_BYTES:]
    if entry[:_CHECKSUM_BYTES] != hashlib.sha256(payload).digest():
        _log.warning("Halo: the cache entry %s is damaged and will be made again.", path)
        return None
    return payload


def write(key: str, payload: bytes) -> bool:
    """Stores ``payload`` under ``key``, and says whether that worked."""
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(payload).digest() + payload)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            _log.warning(
                "Halo: cannot write to the cache in %s (%s), so kernels will be compiled again "
                "after a restart. Set HALO_KERNEL_CACHE to a writable folder.",
                path.parent,
                error,
            )
        return False
    return True


@functools.cache
def _source_digest() -> str:
    return _sources.digest("".join(variant.source() for variant in VARIANTS.values()))


def _finding_key(key: str) -> str:
    return f"finding {_source_digest()} {key}"


def remember(key: str, value: Any) -> None:
    """Keeps a JSON value until the device source changes. Put the card's name in ``key``."""
    payload = json.dumps(value).encode()
    if write(_finding_key(key), payload):
        _unsaved.pop((directory(), key), None)
    else:
        _unsaved[directory(), key] = payload


def recall(key: str) -> Any:
    """The value remembered under ``key``, or None."""
    payload = _unsaved.get((directory(), key)) or read(_finding_key(key))
    return None if payload is None else json.loads(payload)
