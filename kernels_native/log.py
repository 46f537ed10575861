"""The pack's one logger."""

from __future__ import annotations

import functools
import logging

log = logging.getLogger("halo")


@functools.cache
def warn_once(message: str) -> None:
    log.warning("Halo: %s.", message)
