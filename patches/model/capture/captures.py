"""What is kept of a model's captures. It has no module and no tensor, and outlasts any LoRA."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ....engine.blocks import (
    Graph,
    Graphs,
    Lend,
    LinearCall,
    Runner,
    linear_work,
    make_plan,
    unfused,
)
from ....kernels_native.dequantize import PLAIN
from ....kernels_native.tokens import TokenOps
from ...guards import Bindings
from .segments import Choice

#: With more, a tree or the set of plans is begun again. Each new size or prompt adds a few.
_MOST_SEGMENTS, _MOST_PLANS = 2048, 512
#: In one sampling, for one structure. More would cost more than they save.
_MOST_LATE_CAPTURES, _MOST_NEW_TREES = 10, 4
#: A plan that keeps this share of a block's launches takes more of the CPU's time than the block's
#: own code does. That shows unless the GPU is the slower, as it is from this many multiply-adds.
_MOST_LAUNCHES, _LEAST_WORK = 0.85, 250e9
#: So does any plan of fewer ops than this, such as a lone MLP's, even as a CUDA graph.
_FEWEST_OPS = 8


@dataclass(eq=False)
class Planned:
    graph: Graph
    stock: Runner
    #: The same as ``stock`` if no rule may be used.
    fused: Runner
    written: list[int]
    #: The multiply-adds of all its linear layers.
    work: int
    layers: list[int]
    #: The most memory that the block's own ops hold, and that the plan does.
    peaks: tuple[int, int]
    is_checked: bool = False

    def pays(self, has_graphs: bool, has_slow_sums: bool) -> bool:
        """Whether the plan is worth running in place of a whole module's own code. The last flag
        says that the card is slow in stock's arithmetic, and has been offered another."""
        if self._spares_work:
            return True
        if len(self.graph.ops) < _FEWEST_OPS:
            return has_slow_sums
        return self._spares_launches or (has_graphs and Graphs.can_take(self.fused))

    @property
    def _forms(self) -> list[Any]:
        targets = (op.target for op in self.fused.plan.graph.ops)
        return [each.layer.form for each in targets if isinstance(each, Lend)]

    @cached_property
    def _spares_work(self) -> bool:
        """Whether the card sets the pace, or ComfyUI has more to do for a layer than to cast it."""
        return (
            self.work >= _LEAST_WORK
            or any(
                x.scales or x.rank or (x.stored and x.stored.format != PLAIN) for x in self._forms
            )
            or any(getattr(op.target, "is_quantized", False) for op in self.fused.plan.graph.ops)
        )

    @cached_property
    def _spares_launches(self) -> bool:
        launches = len(self.fused.plan.graph.ops) - len(self._forms)
        return launches < _MOST_LAUNCHES * len(self.graph.ops) or any(x.stored for x in self._forms)

    @staticmethod
    def of(graph: Graph, ops: TokenOps) -> Planned:
        stock, fused = (
            Runner(plan, ops.device) for plan in (unfused(graph), make_plan(graph, ops))
        )
        layers = [op.target.number for op in graph.ops if isinstance(op.target, LinearCall)]
        work, peaks = (
            sum(map(linear_work, graph.ops)),
            (stock.plan.peak_bytes, fused.plan.peak_bytes),
        )
        return Planned(graph, stock, fused, graph.written_inputs, work, layers, peaks)


@dataclass(eq=False)
class Tree:
    """All that has been captured of one method of one structure."""

    first: Choice = field(default_factory=Choice)
    bindings: Bindings = field(default_factory=Bindings)
    segments: int = 0
    #: Whether it holds another pack's code, whose closure may hold the model.
    is_foreign: bool = False
    #: How many calls in this sampling have needed a capture, other than each block's first.
    late_captures: int = 0
    #: Set for the rest of a sampling in which the code that it runs keeps being replaced.
    is_restless: bool = False

    @property
    def fallback_reason(self) -> str | None:
        """Why nothing more is captured in this sampling."""
        if self.is_restless:
            return "another pack keeps replacing the code that it runs"
        is_spent = self.late_captures >= _MOST_LATE_CAPTURES
        return "its arguments differ on every call" if is_spent else None


class Captures:
    def __init__(self) -> None:
        self._trees: dict[Any, Tree] = {}
        self._plans: dict[str, Planned] = {}
        self._new_trees: Counter[Any] = Counter()

    def tree(self, key: Any) -> Tree:
        tree = self._trees.get(key)
        if tree is None or tree.segments > _MOST_SEGMENTS or not tree.bindings.hold():
            self._new_trees[key] += 1
            is_restless = self._new_trees[key] > _MOST_NEW_TREES
            tree = self._trees[key] = Tree(is_foreign=is_restless, is_restless=is_restless)
        return tree

    def planned(self, graph: Graph, ops: TokenOps) -> Planned:
        key = repr((graph, ops.device, ops.dtype, ops.name))
        if key not in self._plans:
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = Planned.of(graph, ops)
        return self._plans[key]

    def end_sampling(self) -> None:
        self._trees = {key: tree for key, tree in self._trees.items() if not tree.is_foreign}
        self._new_trees.clear()
        for tree in self._trees.values():
            tree.late_captures = 0
