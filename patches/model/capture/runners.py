"""Gives each call of a segment its plan and its runner, and checks a plan on its first call."""

from __future__ import annotations

from collections.abc import Hashable
from hashlib import blake2b
from typing import TYPE_CHECKING

from torch import Tensor

from ....engine.blocks import Graph, Ref, Runner, disagrees, with_arithmetic
from ...memory import allocation_graph, is_out_of_memory
from ..precision import BlockChoices
from .captures import Captures, Planned
from .segments import Segment
from .structure import Settings

if TYPE_CHECKING:
    from .replay import _Host


def _overlaps(inputs: list[Tensor], wholes: tuple[Ref, ...], written: list[int]) -> bool:
    starts = [each.data_ptr() for each in inputs]
    stops = [start + len(whole.extent) for start, whole in zip(starts, wholes, strict=True)]
    return any(
        other != place and starts[other] < stops[place] and starts[place] < stops[other]
        for place in written
        for other in range(len(inputs))
    )


class _Variants:
    """A segment's plans. Each is made when a call first wants it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.key = graph, blake2b(repr(graph).encode()).hexdigest()
        #: By the arithmetic of the layers and of attention. None is stock's throughout.
        self.plans: dict[Hashable, Planned] = {}


class Runners:
    """Serves one method of one module, for one sampling."""

    def __init__(self, name: Hashable, settings: Settings, captures: Captures) -> None:
        """``name`` is the same in every sampling."""
        self._name, self._settings, self._captures = name, settings, captures
        #: By a segment's place in the call, and its graph. Segments come and go with what else
        #: has been captured, so no choice may depend on which one it is.
        self._choices: dict[tuple[int, str, int], BlockChoices | None] = {}

    def planned(self, segment: Segment, host: _Host) -> Planned | None:
        """Returns the plan for this call, or None if the segment has a new fallback reason.

        It sets ``host.choices`` and ``host.watch``.
        """
        if segment.planned is None:
            assert segment.graph is not None
            if any(segment.sources[place].name for place in segment.graph.written_inputs):
                segment.fallback_reason = "it changes its own parameters"
                return None
            segment.planned = _Variants(segment.graph)
        variants: _Variants = segment.planned
        choices = host.choices = self._choices_for(variants, depth=len(host.roots[2]))
        host.watch = choices.begin() if choices else None
        if (key := choices and (choices.offer.signature, choices.pattern)) not in variants.plans:
            graph = choices.offer.graph(choices.pattern) if choices else variants.graph
            variants.plans[key] = self._captures.planned(graph, self._settings.ops)
        return variants.plans[key]

    def _choices_for(self, variants: _Variants, depth: int) -> BlockChoices | None:
        settings, precision = self._settings, self._settings.precision
        if precision is None or precision.has_given_up:
            return None
        if (key := (depth, variants.key, precision.restarts)) not in self._choices:
            attend = settings.attention and settings.attention.attend
            self._choices[key] = precision.in_block(
                (self._name, depth), variants.key, variants.graph, settings.ops, attend
            )
        return self._choices[key]

    def runner(self, planned: Planned, inputs: list[Tensor], host: _Host) -> Runner:
        """Returns what runs the plan on these inputs. The host must be lending its layers."""
        if planned.written and _overlaps(inputs, planned.graph.inputs, planned.written):
            return planned.stock
        if not planned.is_checked:
            if _disagrees(planned, inputs, host) and self._is_wrong(planned, inputs, host):
                planned.fused = planned.stock
            planned.is_checked = True
        return planned.fused

    def _is_wrong(self, planned: Planned, inputs: list[Tensor], host: _Host) -> bool:
        """Sharp attention can magnify another arithmetic's roundings beyond any tolerance. So a
        plan that has one is judged by what the same rules make in stock's."""
        graph = with_arithmetic(host.segment.planned.graph, dict.fromkeys(planned.layers, "stock"))
        plain = self._captures.planned(graph, self._settings.ops)
        return plain is planned or plain.fused is plain.stock or _disagrees(plain, inputs, host)


def _disagrees(planned: Planned, inputs: list[Tensor], host: _Host) -> bool:
    host.is_check = True
    with allocation_graph.paused():
        try:
            return disagrees(planned.graph, planned.stock, planned.fused, inputs, host)
        except Exception as error:
            # The block's own ops need more memory than its plan, which may still fit.
            if is_out_of_memory(error):
                return False
            raise
        finally:
            host.give_all_back()
            host.is_check = False
