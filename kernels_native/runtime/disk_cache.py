"""Compiled kernels and small findings, kept between runs outside the pack's folder.

The cache only ever saves time. An entry is renamed into place whole and starts with a checksum,
so servers can share the folder, a damaged entry is a miss, and a failed write is a warning.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from ..log import log, warn_once
from ..settings import kernel_cache as directory

_PACKAGE = "kernels_native"
_SOURCE_SUFFIXES = (".py", ".cuh")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WAITS = (0.01, 0.02, 0.05, 0.1, 0.1, 0.2)
#: Entries that could not be written, so that they last at least as long as the process.
_unsaved: dict[tuple[Path, str], bytes] = {}
_locks: dict[str, threading.Lock] = {}


def lock(key: str) -> threading.Lock:
    """Held while an entry is looked up and made, so that a second thread waits and finds it."""
    return _locks.setdefault(key, threading.Lock())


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
        log.warning("Halo: the cache entry %s is damaged and will be made again.", path)
        return None
    return payload


def write(key: str, payload: bytes) -> bool:
    """Stores ``payload`` under ``key``, and says whether that worked."""
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(payload).digest() + payload)
        _replace(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if read(key) == payload:  # another server wrote it
            return True
        warn_once(
            f"cannot write to the cache in {path.parent} ({error.strerror}), so kernels will be "
            "compiled again after a restart. Set HALO_KERNEL_CACHE to a writable folder"
        )
        return False
    return True


def keep(key: str, payload: bytes) -> None:
    """As ``write``, and in memory where that fails."""
    if write(key, payload):
        _unsaved.pop((directory(), key), None)
    else:
        _unsaved[directory(), key] = payload


def find(key: str) -> bytes | None:
    """What was kept under ``key``."""
    return _unsaved.get((directory(), key)) or read(key)


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while either file is open, as in another server or a virus scanner."""
    for seconds in _WAITS:
        with contextlib.suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(seconds)
    draft.replace(path)


def _package_digest(member: Path) -> str:
    """Digests the Python and device source of the package that ``member`` lies in, and of the
    packages beside it, whose code is timed too."""
    own = next(folder for folder in member.parents if folder.name == _PACKAGE)
    packages = {own, *(face.parent for face in own.parent.glob("*/__init__.py"))}
    digest = hashlib.sha256()
    for path in sorted(path for package in packages for path in package.rglob("[!.]*")):
        if path.suffix in _SOURCE_SUFFIXES:
            digest.update(path.relative_to(own.parent).as_posix().encode(errors="replace"))
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# Taken on import: the pack may be updated under a running server, which keeps the old code.
_SOURCE_DIGEST = _package_digest(Path(__file__))


def _finding_key(key: str) -> str:
    return f"finding {_SOURCE_DIGEST} {key}"


def remember(key: str, value: Any) -> None:
    """Keeps a JSON value until the pack's source changes. ``key`` has all else it depends on."""
    keep(_finding_key(key), json.dumps(value).encode())


def recall(key: str) -> Any:
    """The value remembered under ``key``, or None."""
    payload = find(_finding_key(key))
    return None if payload is None else json.loads(payload)
