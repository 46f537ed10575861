"""Records launches, so that a plan's later runs skip the Python that built their parameters.

A tape belongs to one allocation. When that moves, so do the recorded addresses within it: the
fields that catalog/abi.py declares as POINTER, and tensor maps. Any other address stays as it was.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy
import torch

from ..catalog import Struct, Variant
from . import driver

tensor_map = lru_cache(maxsize=8192)(driver.tensor_map)

#: For each tensor map in a launch's parameters: its offset, and the arguments that made it.
Maps = Sequence[tuple[int, tuple[Any, ...]]]


@cache
def _pointer_words(layout: Struct) -> numpy.ndarray:
    return numpy.array(layout.pointer_offsets, dtype=numpy.int64) // 8


class Launch(NamedTuple):
    function: int
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    params: bytes
    cluster: int


class _Recorder(Protocol):
    def add(self, variant: Variant, launch: Launch, maps: Maps) -> None: ...


class _Recording(threading.local):
    tape: _Recorder | None = None


recording = _Recording()


class Tape:
    def __init__(self, base: int) -> None:
        self._base = base
        self._params = bytearray()
        self._words: list[numpy.ndarray] = []
        self._maps: dict[tuple[Any, ...], list[int]] = {}
        #: Each launch, and where its parameters are.
        self._current: list[tuple[Launch, slice]] = []
        self.takes: dict[int, list[tuple[Launch, slice]]] = {}

    @contextmanager
    def record(self, take: int) -> Iterator[None]:
        """All the work inside must be launches of ours."""
        recording.tape, self._current = self, []
        try:
            yield
            self.takes[take] = self._current
        finally:
            recording.tape = None

    def add(self, variant: Variant, launch: Launch, maps: Maps) -> None:
        assert variant.recordable and variant.params, f"{variant.name} cannot be recorded"
        start = len(self._params)
        self._params += launch.params
        self._words.append(_pointer_words(variant.params) + start // 8)
        for offset, arguments in maps:
            key = (arguments[0] - self._base, *arguments[1:])
            self._maps.setdefault(key, []).append(start + offset)
        self._current.append((launch._replace(params=b""), slice(start, len(self._params))))

    def move_to(self, base: int) -> None:
        if base != self._base and self._words:
            words = numpy.frombuffer(self._params, dtype=numpy.int64)
            self._words = [numpy.concatenate(self._words)]
            held = self._words[0][words[self._words[0]] != 0]
            words[held] += base - self._base
            del words  # a bytearray cannot grow while it is viewed
            for (offset, *arguments), starts in self._maps.items():
                encoded = tensor_map(base + offset, *arguments)
                for start in starts:
                    self._params[start : start + len(encoded)] = encoded
        self._base = base

    def play(self, take: int, stream: torch.cuda.Stream) -> None:
        for (function, grid, threads, shared_bytes, _, cluster), place in self.takes[take]:
            params = bytes(self._params[place])
            driver.launch(
                function, grid, threads, shared_bytes, stream.cuda_stream, params, cluster
            )
