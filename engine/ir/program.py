"""What a network is, as data: a list of stages, and the output that is taken from one of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from .axes import Size
from .stages import (
    Input,
    Norm,
    Output,
    Stage,
)


@dataclass(frozen=True)
class Program:
    """Stage 0 is the Input. A stage that the output does not depend on is never run."""

    stages: tuple[Stage, ...]
    output: Output

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, because every call looks its program up in several caches."""
        return hash((self.stages, self.output))

    @property
    def input(self) -> Input:
        first = self.stages[0]
        assert isinstance(first, Input)
        return first

    @property
    def is_encoder(self) -> bool:
        """An encoder takes a picture's few channels to a latent's many."""
        return self.input.channels < self.output.channels

    @cached_property
    def live(self) -> tuple[int, ...]:
        """The stages that run, in order."""
        wanted = {self.output.source}
        for index in reversed(range(len(self.stages))):
            if index in wanted:
                wanted.update(self.stages[index].sources())
        return tuple(sorted(wanted))

    def index_of(self, stage: Stage) -> int:
        return self._indices[stage]

    @cached_property
    def _indices(self) -> dict[Stage, int]:
        return {self.stages[index]: index for index in self.live}

    @cached_property
    def norms(self) -> tuple[tuple[int, int, Norm], ...]:
        """For each stage that runs and applies a norm: its index, its main source, and the norm."""
        stages = ((index, self.stages[index]) for index in self.live)
        return tuple((i, s.sources()[-1], norm) for i, s in stages if (norm := s.source_norm()))


def depth(stage: Stage | Output) -> int:
    """The channels of a stage's pixels, an Input's or Output's patches included."""
    return stage.channels * (stage.patch**2 if isinstance(stage, Input | Output) else 1)


@lru_cache(maxsize=64)
def sizes(program: Program, size: Size) -> Sequence[Size]:
    """Each stage's output size, for an input of ``size``."""
    found: list[Size] = []
    for stage in program.stages:
        sources = stage.sources()
        found.append(stage.size(found[sources[-1]] if sources else size))
    return tuple(found)


def lowest_size(program: Program, size: Size) -> Size:
    found = sizes(program, size)
    return Size(*map(min, zip(*(found[index] for index in program.live), strict=True)))


def output_size(program: Program, size: Size) -> Size:
    frames, height, width = sizes(program, size)[program.output.source]
    return Size(frames, height * program.output.patch, width * program.output.patch)
