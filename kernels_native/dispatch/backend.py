"""A back end: for each op and problem, the fastest kernels that work, and why none faster do."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic

from ..catalog import VARIANTS, ConvTile
from ..conv import CONVOLUTION, ConvConfig, ConvProblem, FilterShape, tiles
from ..frame_io import FRAME_IO
from ..norm import NORM
from ..op import K_co, Kernels, Op
from ..runtime import background, driver, loader
from ..settings import BACKENDS
from . import selftest

#: What plans are made for when there is no GPU to ask. Every kernel works on it.
_ANY_CARD = driver.Card("any card", 90, 227 * 1024, 132)


@dataclass(frozen=True)
class Selected(Generic[K_co]):
    kernels: K_co
    #: Why no faster ones; empty if the card has none.
    reason: str = ""
    #: Why faster ones that take the problem do not work here: a loss that the user should hear of.
    failure: str = ""


class Probe:
    """Finds out which kernels work on one card, when they are first wanted."""

    def __init__(self, index: int) -> None:
        self.index, self.card = index, loader.usable_card(index)

    def has_instructions_of(self, kernels: Kernels) -> bool:
        """False for kernels written for one other architecture, whose absence is no loss."""
        variants = map(VARIANTS.__getitem__, kernels.variants)
        return all(v.runs_on(self.card.capability) for v in variants if v.architecture_specific)

    def failure(self, kernels: Kernels, problem: Hashable) -> str | None:
        if reason := kernels.broken(problem, self.card, self._unavailable(kernels)):
            return reason
        with contextlib.suppress(loader.KernelUnavailable):  # the loader keeps each one's reason
            loader.prepare(kernels.variants, self.index)
        failed = self._unavailable(kernels)
        if reason := kernels.broken(problem, self.card, failed):
            return reason
        loaded = tuple(name for name in kernels.variants if name not in failed)
        for name, fault in selftest.failures(self.index, loaded).items():
            failed[name] = f"{name} failed its self-test on this card ({fault})"
        return kernels.broken(problem, self.card, failed)

    def _unavailable(self, kernels: Kernels) -> dict[str, str]:
        choices = loader.choices(self.index)
        return {name: choices[name].reason for name in kernels.variants if not choices[name].route}


@dataclass(frozen=True)
class Backend:
    """``select`` gives a device's. ``Backend("mma")`` takes the kernels to work, which is enough
    to plan with no GPU."""

    #: The fastest tier that may be taken, and why that is not the fastest of all.
    ceiling: str
    ceiling_reason: str = ""
    probe: Probe | None = None
    #: Tiles that have won a timing on the card, by the layer that was timed.
    timed_tiles: frozenset[tuple[FilterShape, ConvTile]] = frozenset()
    _selected: dict[Hashable, Selected[Any]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def with_tiles(self, winners: Mapping[FilterShape, ConvTile]) -> Backend:
        timed = replace(self, timed_tiles=frozenset({**dict(self.timed_tiles), **winners}.items()))
        object.__setattr__(timed, "_selected", self._selected)  # the same kernels work
        return timed if winners else self

    def select(self, op: Op[K_co], problem: Hashable = None) -> Selected[K_co]:
        """The kernels for a problem, compiled and tested. With no problem, the op's fastest."""
        key = op, problem
        return self._selected.get(key) or self._selected.setdefault(key, self._search(op, problem))

    def _search(self, op: Op[K_co], problem: Hashable) -> Selected[K_co]:
        reason = failure = ""
        for kernels in op.native:
            if BACKENDS.index(kernels.tier) < BACKENDS.index(self.ceiling):
                reason = self.ceiling_reason
            elif self.probe and not self.probe.has_instructions_of(kernels):
                continue
            elif problem is not None and (limit := kernels.unsupported(problem)):
                reason = limit
            elif self.probe and (found := self.probe.failure(kernels, problem)):
                reason = failure = found
            else:
                return Selected(kernels, reason, failure)
        return Selected(op.reference, reason, failure)

    def first_choice(self, op: Op[K_co]) -> K_co:
        """What ``select`` gives unless some kernel fails. Nothing is compiled."""
        allowed = BACKENDS[BACKENDS.index(self.ceiling) :]
        for kernels in op.native:
            if kernels.tier in allowed and self.probe and self.probe.has_instructions_of(kernels):
                return kernels
        return op.reference

    @property
    def is_compiling(self) -> bool:
        """Whether ``select`` may have to wait for kernels that are compiled in the background."""
        return self.probe is not None and background.is_compiling(self.probe.index)

    @property
    def card(self) -> driver.Card:
        return self.probe.card if self.probe else _ANY_CARD

    def convolution(self, shape: FilterShape) -> ConvConfig:
        """How a filter runs between 16-bit frames."""
        kind = tiles.timed_as(shape) if self.timed_tiles else None
        timed = next((tile for layer, tile in self.timed_tiles if layer == kind), None)
        kernels = self.select(CONVOLUTION, ConvProblem(shape)).kernels
        return kernels.configure(shape, self.card, timed)

    def _summary(self) -> tuple[str, str]:
        for op in (NORM, FRAME_IO):
            if not (found := self.select(op)).kernels.is_native:
                return "torch", found.reason
        convolution = self.select(CONVOLUTION)
        name = convolution.kernels.tier if convolution.kernels.is_native else "cudnn"
        return name, convolution.reason

    @property
    def name(self) -> str:
        """For a VAE's record, in ``HALO_BACKEND``'s words: what runs its convolutions, or "torch"
        without our kernels around them."""
        return self._summary()[0]

    @property
    def reason(self) -> str:
        """Why ``name`` is no faster one, when that is a loss that the user should hear of."""
        return self._summary()[1]

    @property
    def is_native(self) -> bool:
        """Whether our kernels do a VAE's work between its convolutions."""
        return self.name != "torch"
