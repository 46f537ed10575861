"""Pauses the garbage collector while any thread plans.

Planning makes objects by the hundred thousand, and would set off full collections, each of which
walks everything that ComfyUI has loaded.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Python 3.12 itself freezes a few hundred objects, and does so again when it next meets them.
_IMMORTALS = 2000

_lock = threading.Lock()
_pauses = 0
_was_enabled = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """The collector is the process's, so the first thread in stops it and the last one out starts
    it again."""
    global _pauses, _was_enabled
    with _lock:
        if not _pauses:
            _was_enabled = gc.isenabled()
            gc.disable()
            if _was_enabled:
                gc.collect(1)  # others' young garbage, which may hold VRAM, must not be aged
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses and _was_enabled:
                _age_everything()
                gc.enable()


def _age_everything() -> None:
    """Moves all objects to the oldest generation, which takes no time. The next young collection
    would otherwise walk the whole plan. Objects that someone else has frozen must stay so."""
    if gc.get_freeze_count() < _IMMORTALS:
        gc.freeze()
        gc.unfreeze()
