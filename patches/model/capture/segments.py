"""What a capture leaves: a tree of segments, with a choice by what was read before each."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....engine.blocks import Graph, Ref
from .reads import Probe


class Source(NamedTuple):
    """Where a graph's input comes from."""

    #: "read" for a probe's value, "carried" for an input or output of the segment before,
    #: "parameter" for a module's own tensor, or "lent" for one with its LoRAs applied.
    kind: str
    place: int
    name: str = ""


@dataclass(eq=False)
class Segment:
    """What runs between two leaves."""

    graph: Graph | None = None
    sources: list[Source] = field(default_factory=list)
    #: For each buffer that outlasts it, its whole and its place among the inputs and outputs.
    kept: list[tuple[Ref, int]] = field(default_factory=list)
    #: The templates of the arguments of each ``ForeignCall``.
    attention: list[Any] = field(default_factory=list)
    #: The template of the module's result or, if a leaf follows, of the leaf and its arguments.
    template: Any = None
    #: The leaf's place among the modules if it is one, and words for the report.
    module: int | None = None
    around: str | None = None
    following: Choice | None = None
    fallback_reason: str | None = None
    #: What runs the graph, once it has been planned.
    planned: Any = None


@dataclass(eq=False)
class Choice:
    """The segments that may come at one point, by what their Python read."""

    #: The modules that could not be captured, why, and from which segment on they are leaves.
    leaves: dict[int, tuple[str, int]] = field(default_factory=dict)
    probes: dict[Probe, dict[Hashable, Segment]] = field(default_factory=dict)

    def find(self, roots: Sequence[Any]) -> tuple[Segment, list[Any]] | None:
        for probe, segments in self.probes.items():
            if (found := probe.read(roots)) and (segment := segments.get(found[0])):
                return segment, found[1]
        return None
