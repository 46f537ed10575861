"""Work that runs behind its caller, who waits only when too much of it is unfinished."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Backlog:
    """Results reach `on_result` in order, on the caller's thread. So does the first error."""

    def __init__(
        self, threads: int, length: int, on_result: Callable[[Any], None] = lambda result: None
    ) -> None:
        self._pool = ThreadPoolExecutor(threads, "halo-encoder")
        self._length, self._on_result = length, on_result
        self._waiting: deque[Future[Any]] = deque()

    def add(self, work: Callable[..., Any], *arguments: Any) -> None:
        self._waiting.append(self._pool.submit(work, *arguments))
        self._collect(self._length)

    def finish(self) -> None:
        try:
            self._collect(0)
        finally:
            self._pool.shutdown()

    def _collect(self, most_left: int) -> None:
        try:
            while len(self._waiting) > most_left or (self._waiting and self._waiting[0].done()):
                self._on_result(self._waiting.popleft().result())
        except BaseException:
            # What follows a gap is of no use.
            self._waiting.clear()
            self._pool.shutdown(cancel_futures=True)
            raise
