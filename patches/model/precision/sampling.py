"""When a sampling's trials are held, and when a call of the model is made again.

Every sampling starts afresh, and holds its trials in the same calls. So its choices depend only on
its own activations and on stored timings. The sampling before decides only where it waits for a
verdict.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from comfy.patcher_extension import copy_nested_dicts
from torch import Tensor

from ....engine.blocks import Graph
from ....kernels_native.attention import AttentionTrial, WeightNoise
from ....kernels_native.tokens import TokenOps
from ...memory import allocation_graph
from ..failures import failure, is_one_of_several_ranks
from .attention import AttentionBatches, AttentionChoice
from .blocks import BlockChoices, Offer
from .findings import Findings, Verdict, keep_promise
from .layer_trial import LayerTrial
from .timings import may_wait

PRECISIONS = ("auto", "full")
_EARLY, _LATE = 1, 2
#: The late trial comes when this share of the steps is done.
_LATE_SHARE = 0.7
_NOT_FINITE = "a value was not finite"
#: Calls a model with a ControlNet's outputs and the ``transformer_options``.
_Apply = Callable[[Any, dict[str, Any]], Any]


class Precision:
    """Holds the choices of one sampling."""

    def __init__(
        self,
        precision: str,
        findings: Findings,
        is_captured: Callable[[], bool],
        roomy: set[Hashable],
    ) -> None:
        """``is_captured`` says whether every block is one plan so far, and so keeps no state.
        ``roomy`` has the layers whose int8 attention was well within the limit in the last
        sampling's first call, and gets this one's."""
        self._is_captured, self._may_repeat = is_captured, True
        self.findings, self._is_asked_auto = findings, precision == "auto"
        self._roomy, self._likely_roomy = roomy, {*roomy}
        self._weakly = weakref.proxy(self)
        #: How often all choices have been dropped.
        self.restarts = 0
        self._start()

    def _start(self) -> None:
        self._roomy.clear()
        self._is_first_call = True
        self.trial, self.is_auto = AttentionTrial(), self._is_asked_auto
        #: A layer is tried in its first call of each round.
        self.round = _EARLY
        #: Whether the sampling has used any but stock's arithmetic.
        self.has_risked = False
        #: Whether the call in which it gave up is made again.
        self._redoes = False
        self.attention_batches = AttentionBatches(self.trial)
        #: By layer, the size of each row of its weight, which its first trial measures.
        self.row_sizes: dict[Hashable, Tensor] = {}
        #: Each says whether a layer's int8 attention in this call was within the limit.
        self.late_checks: list[Callable[[], bool]] = []
        self._offers: dict[Hashable, Offer] = {}
        self._layer_trial: LayerTrial | None = None
        self._on_trial: dict[Offer, list[BlockChoices]] = defaultdict(list)
        self._in_slot: dict[Hashable, AttentionChoice] = {}
        self._slot_calls: Counter[Hashable] = Counter()

    @property
    def has_given_up(self) -> bool:
        return self.findings.fallback_reason is not None

    @property
    def may_repeat(self) -> bool:
        """Whether the model may be called again. If not, nothing runs before it has passed."""
        self._may_repeat = self._may_repeat and self._is_captured()
        return self._may_repeat

    def forbid_repeats(self) -> None:
        self._may_repeat = False

    def give_up(self, reason: str) -> None:
        """Has the sampling finished in full precision, from this call on if that can be redone."""
        if not self.has_given_up:
            # A second call may spoil a model's state, but no more than such a value does.
            is_spoiled = reason == _NOT_FINITE and not is_one_of_several_ranks()
            self._redoes = is_spoiled or self.may_repeat
            work = "the work was redone" if self._redoes else "the later steps ran"
            self.findings.fallback_reason = f"{reason}, so {work} in full precision"
        self.is_auto = False

    def expects_room(self, layer: Hashable) -> bool:
        return layer in self._likely_roomy

    def note_room(self, layer: Hashable) -> None:
        if self._is_first_call:
            self._roomy.add(layer)

    def expect_finite(self, verdicts: Sequence[Verdict]) -> None:
        """A later kernel may hide such a value, as quantizing does."""
        if any(verdict.stock.overall == math.inf for verdict in verdicts):
            self.give_up(_NOT_FINITE)

    def in_block(
        self, block: Hashable, key: str, graph: Graph, ops: TokenOps, attend: Any
    ) -> BlockChoices | None:
        """Returns None if there is nothing to choose. Equal graphs must have one ``key``."""
        if (kind := (key, self.may_repeat)) not in self._offers:
            self._offers[kind] = Offer(graph, ops, self.is_auto, self.may_repeat)
        offer = self._offers[kind]
        has_choice = offer.layers or offer.attention
        return BlockChoices(self._weakly, offer, block, attend) if has_choice else None

    def in_slot(self, q: Tensor, k: Tensor, options: dict[str, Any]) -> AttentionChoice:
        """Outside a plan, a layer is known by its block if ComfyUI names that, and by its turn."""
        block = repr((options.get("block"), options.get("block_type"), options.get("block_index")))
        self._slot_calls[kind := (block, q.shape, k.shape)] += 1
        if (layer := (kind, self._slot_calls[kind])) not in self._in_slot:
            self._in_slot[layer] = AttentionChoice(self._weakly, layer, WeightNoise())
        return self._in_slot[layer]

    def enter_trial(self, block: BlockChoices) -> LayerTrial:
        self._layer_trial = self._layer_trial or LayerTrial(block.offer.ops)
        with allocation_graph.paused():
            self._layer_trial.try_batches()
        self._on_trial[block.offer].append(block)
        return self._layer_trial

    def counting(self, apply: _Apply) -> _Apply:
        """Returns the model's call, which counts its attention calls from its start."""

        def counted(control: Any, options: dict[str, Any]) -> Any:
            self._slot_calls.clear()
            return apply(control, options)

        return counted

    def call(self, apply: _Apply, control: Any, options: dict[str, Any], sigma: Any) -> Any:
        """Calls the model, and again if its result may not be kept."""
        if not may_wait():
            return apply(control, options)
        is_trying = self.has_risked or self.findings.layers.chosen
        if is_trying and self.round == _EARLY and _is_late(sigma, options.get("sample_sigmas")):
            self.round = _LATE
        while not self.has_given_up:
            # A U-Net takes the ControlNet's outputs out of their lists as it goes.
            spare = control and copy_nested_dicts(control)
            result = apply(control, options)
            if self._may_keep(result):
                return result
            control = spare
            del result
        return apply(control, options)

    def end(self) -> None:
        """Frees what a cancelled call has left, and what the trials kept on the device."""
        self._layer_trial, self.trial = None, AttentionTrial()
        self.attention_batches = AttentionBatches(self.trial)
        self._on_trial.clear()
        self.row_sizes.clear()
        self.late_checks.clear()

    def _may_keep(self, result: Any) -> bool:
        is_finite = not (self.has_risked and isinstance(result, Tensor)) or result.isfinite().all()
        try:
            if self._likely_roomy and self.may_repeat and not self._are_within_limit():
                self._start_again()
                return False
            has_passed = self._judge()
        except Exception as error:  # Cancel is not one
            has_passed = False
            self.give_up(failure(error))
            self.end()
        self._is_first_call, self._likely_roomy = False, set()
        if self._roomy and not self.may_repeat:
            self._roomy.clear()
        if not is_finite:
            self.give_up(_NOT_FINITE)
        if self.has_given_up:
            return not self._redoes
        is_kept = has_passed or not self.may_repeat
        self.findings.repeats += not is_kept
        return is_kept

    def _start_again(self) -> None:
        """The first call ran a layer that it would have refused by waiting. That has changed what
        later layers were tried on, so no verdict stands."""
        vars(self.findings).update(vars(Findings(repeats=1)))
        self._likely_roomy, self.restarts = set(), self.restarts + 1
        self._start()

    def _are_within_limit(self) -> bool:
        checks, self.late_checks = self.late_checks, []
        are_within = [check() for check in checks]  # each records its verdict
        return all(are_within)

    def _judge(self) -> bool:
        """Finishes the call's trials, and says whether what ran has kept the promise."""
        trial, blocks = self._layer_trial, self._on_trial
        self._layer_trial, self._on_trial = None, defaultdict(list)
        # All that the card has tried already is judged while it finishes the call.
        earlier = self.attention_batches.launch_all()
        if trial:
            trial.judge_earlier()
        attention = self.attention_batches.judge(earlier)
        every = [block for own in blocks.values() for block in own]
        ran = {block: block.judge() for block in every if block.has_verdicts}
        if trial:
            trial.judge()
        attention += self.attention_batches.judge()
        layers = [x for block in every for x in (ran[block] if block in ran else block.judge())]
        for offer, own in blocks.items():
            offer.settle(own)
        self.expect_finite(attention + layers)
        return self._are_within_limit() and keep_promise(layers) and keep_promise(attention)


def _is_late(sigma: Any, sigmas: Any) -> bool:
    if not (isinstance(sigma, Tensor) and isinstance(sigmas, Tensor)) or len(sigmas) < 2:
        return False
    late = sigmas[int(_LATE_SHARE * (len(sigmas) - 1))]
    return float(sigma.max()) <= 1.001 * float(late)  # a sampler may have rounded it
