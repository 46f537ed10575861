"""Answers a module's calls from its captured segments, and captures what has not been seen."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ....engine.blocks import (
    ALIGNMENT,
    AttentionCall,
    ForeignCall,
    LinearCall,
    NotCapturable,
    Ref,
    view_of,
)
from ...guards import is_local
from ..attention import Attention, exact_attention, written
from ..failures import is_one_of_several_ranks
from ..lender import Lender
from ..operands import gguf
from ..precision import BlockChoices
from .capture import Capture
from .captures import Captures, Planned, Tree
from .journal import Journal
from .reads import TensorLike, without_tensors
from .runners import Runners
from .segments import Choice, Segment
from .structure import Settings, Structure
from .templates import build


class FallBack(Exception):
    """The module's own code must make this call. What has been done of it is in the journal."""


class NoGain(Exception):
    """The module's own code is the faster way to make this call, of which nothing has been done."""

    def __init__(self, work: int) -> None:
        #: The multiply-adds of its linear layers.
        self.work = work


class StartAgain(Exception):
    """A call cannot go on and cannot be undone, so the model's whole call must be made anew."""


class _Host(Lender):
    """A segment's calls to ComfyUI. In a check, ComfyUI's own attention stands in for any other."""

    attention: Attention | None
    replayer: Replayer
    segment: Segment
    roots: Sequence[Any]
    made: dict[int, Any]
    is_check = False
    #: Set where the call's layers or its attention have a choice of arithmetic.
    choices: BlockChoices | None = None
    #: Set for a call that is a trial of its layers, and must run op by op.
    watch: Any = None

    def call(self, target: LinearCall | AttentionCall | ForeignCall, *args: Any) -> Tensor:
        if isinstance(target, LinearCall):
            return self.call_layer(target, *args)
        if isinstance(target, AttentionCall):
            assert self.attention is not None
            q, k, v, *out = args
            if self.is_check:
                return written(exact_attention(q, k, v, target.scale), *out)
            return (self.choices or self.attention).in_plan(target, *args)
        function, template = self.segment.attention[target.description]
        tensors = iter(args)
        made = {} if self.is_check else self.made
        given, keywords = build(template, self.roots, lambda ref: next(tensors), made)
        if self.is_check:
            keywords.pop("transformer_options", None)
            keywords.pop("preferred_attention", None)
            return comfy_attention.attention_pytorch(*given, **keywords)
        self.replayer.has_effects = True
        return comfy_attention.wrap_attn(function)(*given, **keywords)


class Replayer:
    """Stands for one method of one module, for one sampling."""

    def __init__(
        self, module: nn.Module, method: str, settings: Settings, captures: Captures
    ) -> None:
        self._module, self._method = module, method
        self._settings, self._captures = settings, captures
        self._runners = Runners((id(module), method), settings, captures)
        self._structure: Structure | None = None
        self._tree = Tree()
        self._calls = 0
        #: Where there is one, a call that fails half-way is undone, and nothing starts again.
        self.journal = Journal() if is_one_of_several_ranks() else None
        #: Whether the last call has done something that must not be done twice.
        self.has_effects = False
        #: Whether it ended within a leaf, whose errors are not Halo's.
        self.is_in_leaf = False
        #: What the last call ran.
        self.segments: list[Segment] = []
        self.plans: list[Planned] = []

    @property
    def structure(self) -> Structure:
        assert self._structure is not None
        return self._structure

    def _refresh(self) -> None:
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            raise FallBack("another pack has hooked every module")
        if torch._C._len_torch_dispatch_stack() or torch._C._is_any_autocast_enabled():
            raise FallBack("another pack runs the model under autocast or a dispatch mode")
        is_same = self._structure is not None and self._structure.holds()
        if not is_same:
            self._structure = Structure(self._module, self._settings)
        if not (is_same and self._tree.bindings.hold()):
            ops, attention = self._settings.ops, self._settings.attention
            how = self._method, ops.device, ops.dtype, ops.name, attention and attention.is_int8
            self._tree = self._captures.tree((self.structure.signature, *how))
            self._tree.is_foreign |= any(is_local(type(each)) for each in self.structure.modules)
        if 0 in self.structure.foreign:
            raise FallBack(f"it runs {self.structure.foreign[0]}")

    def __call__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        within: Callable[[nn.Module], AbstractContextManager[object]],
    ) -> Any:
        """``within`` surrounds the call of a child that is a leaf."""
        self.has_effects, self.is_in_leaf, self.segments, self.plans = False, False, [], []
        if self.journal:
            self.journal.clear()
        self._refresh()
        self._calls += 1
        modules, results = self.structure.modules, list[Any]()
        if self.structure.has_gguf:
            args, named = gguf.plain_within((args, (*kwargs.values(),)), {})
            kwargs = dict(zip(kwargs, named, strict=True))
        roots = args, kwargs, results, modules
        host = _Host(modules, self._settings.ops, self._settings.supply)
        host.attention, host.roots, host.made = self._settings.attention, roots, {}
        host.replayer = self
        choice, carried, past = self._tree.first, list[Tensor](), list[Any]()
        while True:
            segment, values = choice.find(roots) or self._capture(choice, roots, past)
            if segment.fallback_reason:
                raise self._stop(segment.fallback_reason)
            if self.journal and (obstacle := self.journal.obstacle(segment, modules)):
                raise self._stop(obstacle)
            self.segments.append(segment)
            host.segment = segment
            carried = self._run(segment, values, carried, host)
            # Only its layout is needed from here on, for a capture of what follows.
            if results and type(results[-1]) is Tensor:
                results[-1] = TensorLike.of(results[-1])
            values = without_tensors(values) if segment.following else []
            past.append(values)
            tensors = {
                whole.buffer: (x, whole)
                for (whole, _), x in zip(segment.kept, carried, strict=True)
            }
            view = partial(_view, tensors)
            if segment.following is None:
                return build(segment.template, roots, view, host.made)
            function, given, keywords = build(segment.template, roots, view, host.made)
            self.has_effects, self.is_in_leaf, choice = True, True, segment.following
            with contextlib.nullcontext() if segment.module is None else within(function):
                leaf = partial(self.journal.call, function) if self.journal else function
                results.append(gguf.plain(leaf(*given, **keywords)))
            self.is_in_leaf = False
            del tensors, view, given, keywords

    def _stop(self, reason: str) -> Exception:
        if self.segments:
            self.segments[0].fallback_reason = reason
        return StartAgain() if self.has_effects and not self.journal else FallBack(reason)

    def _run(
        self, segment: Segment, values: list[Any], carried: list[Tensor], host: _Host
    ) -> list[Tensor]:
        if (planned := self._runners.planned(segment, host)) is None:
            raise self._stop(str(segment.fallback_reason))
        self.plans.append(planned)
        sources, is_kept = segment.sources, segment.following is not None
        graphs, wholes = self._settings.graphs, planned.graph.inputs
        is_wanted = is_kept or self.has_effects or self._settings.fuses_all
        has_slow_sums = host.choices is not None and self._settings.ops.name != "wgmma"
        if not (is_wanted or planned.pays(graphs is not None, has_slow_sums)):
            raise NoGain(planned.work)
        places = dict.fromkeys(
            planned.layers + [each.place for each in sources if each.kind == "lent"]
        )
        with host.lending(places, planned.fused, is_alone=not segment.attention):
            bound = graphs.bound(id(self), planned.fused, host) if graphs else None
            inputs, addresses = [], 0
            for (kind, place, name), whole in zip(sources, wholes, strict=True):
                if not name:
                    inputs.append(x := (values if kind == "read" else carried)[place])
                    addresses |= x.data_ptr() if whole.shape else 0
                elif bound and kind == "lent" and not is_kept:
                    inputs.append(host.held(place, name, whole))
                else:
                    inputs.append(host.tensor(place, name, kind == "lent", whole, is_kept))
            carried.clear()
            runner = self._runners.runner(planned, inputs, host)
            self.has_effects |= bool(planned.written)
            if self.journal:
                self.journal.keep(inputs[place] for place in planned.written)
            # An input that is not aligned takes other kernels, whose bits may differ.
            if bound and (runner is not planned.fused or addresses % ALIGNMENT):
                bound, inputs = None, [x.to(w.dtype) for x, w in zip(inputs, wholes, strict=True)]
            if graphs:
                inputs += graphs.run(bound, runner, inputs, host)
            else:
                inputs += runner.run(inputs, host, host.watch)
        return [inputs[place] for _, place in segment.kept]

    def _capture(
        self, choice: Choice, roots: Sequence[Any], past: list[Any]
    ) -> tuple[Segment, list[Any]]:
        tree, depth = self._tree, len(roots[2])
        if not depth:
            if tree.fallback_reason:
                raise FallBack(tree.fallback_reason)
            tree.late_captures += self._calls > 1
        leaves = dict(choice.leaves)
        capture = self._attempts(roots, past, leaves, is_trial=False)
        if capture.stopped and not depth:
            known = len(leaves)
            trial = self._attempts(roots, past, leaves, is_trial=True)
            reason = trial.segments[-1][2].fallback_reason
            # With a journal, no leaf is called twice whatever its result turns out to be.
            if trial.stopped and (capture.meets_others or trial.meets_others) and not self.journal:
                reason = f"nothing is known of the result of {trial.segments[-1][2].around}"
            if reason:
                capture.segments[-1][2].fallback_reason = reason
            elif len(leaves) > known:
                capture = self._attempts(roots, past, leaves, is_trial=False)
        found = [segment for _, _, segment in capture.segments]
        is_same = [each.kept for each in found[:depth]] == [each.kept for each in self.segments]
        if not is_same or len(found) <= depth:
            raise self._stop("it went another way when it was captured again")
        found[depth].fallback_reason = found[-1].fallback_reason
        choice.leaves, at = leaves, choice
        for probe, key, segment in capture.segments[depth:]:
            at.probes.setdefault(probe, {})[key] = segment
            at, tree.segments = segment.following or at, tree.segments + 1
        result = choice.find(roots)
        assert result is not None
        return result

    def _attempts(
        self,
        roots: Sequence[Any],
        past: list[Any],
        leaves: dict[int, tuple[str, int]],
        is_trial: bool,
    ) -> Capture:
        """A child that cannot be captured is added to the leaves, and the capture made again."""
        tree = self._tree
        while True:
            capture = Capture(
                self.structure, self._settings, tree.bindings, roots, past, leaves, is_trial
            )
            try:
                capture.run(self._method)
            except NotCapturable as error:
                if capture.culprit and capture.culprit not in leaves:
                    leaves[capture.culprit] = str(error), len(past)
                    continue
            finally:
                tree.is_foreign |= capture.has_foreign_code
            return capture


def _view(tensors: dict[int, tuple[Tensor, Ref]], ref: Ref) -> Tensor:
    return view_of(*tensors[ref.buffer], ref)
