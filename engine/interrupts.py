"""Lets a caller cancel planning, which takes many seconds for a large clip on a small card."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, islice
from typing import TypeVar

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_CHECKS = 0.02
_ITEMS_BETWEEN_POLLS = 64

_poll: ContextVar[Callable[[], None]] = ContextVar("poll", default=lambda: None)


@contextmanager
def interruptible(check: Callable[[], object]) -> Iterator[None]:
    """Planning on this thread calls ``check`` many times a second, and passes on what it raises.
    Only finished results are cached, so an interrupted plan leaves nothing behind."""
    due = time.monotonic()

    def when_due() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            check()
            due = now + _SECONDS_BETWEEN_CHECKS

    token = _poll.set(when_due)
    try:
        yield
    finally:
        _poll.reset(token)


def poll() -> None:
    _poll.get()()


def polled(items: Iterable[_Item]) -> Iterator[_Item]:
    """``items``, with a poll now and then."""
    remaining = iter(items)

    def batch() -> list[_Item]:
        poll()
        return list(islice(remaining, _ITEMS_BETWEEN_POLLS))

    return chain.from_iterable(iter(batch, []))
