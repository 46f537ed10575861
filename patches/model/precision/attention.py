"""One layer's choice of attention, and the batches in which layers' samples are tried."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ....kernels_native.attention import (
    Attend,
    AttentionSample,
    AttentionTrial,
    Fp16AttentionKernels,
    Fp16Problem,
    SampleError,
    WeightNoise,
)
from ...memory import allocation_graph
from .findings import INT8_LIMIT, PROMISE, Verdict
from .timings import faster_sums, may_wait

if TYPE_CHECKING:
    from .sampling import Precision

_Way = TypeVar("_Way")
#: A longer call waits for its verdict, which then costs less than a rare second call of the model.
_LONG_TOKENS = 12_000
#: Of the samples in one batch. Trying it takes about six times as many.
_BATCH_BYTES = 24 << 20
#: A layer whose error was within this share of the limit is next judged when the call has ended.
_ROOMY_SHARE = 2 / 3


def may_pass(dtype: torch.dtype, has_noise: bool) -> bool:
    """Whether stock has an error that could hide that of fp16 sums. In fp16 alone it has not."""
    return dtype == torch.bfloat16 or has_noise


class _Question(NamedTuple):
    """What the samples of one batch have in common."""

    kernels: tuple[Fp16AttentionKernels, ...]
    scale: float | None
    noise: WeightNoise
    layout: Any


class AttentionBatches:
    """Tries the samples of many layers together, and is read when the model's call has ended."""

    def __init__(self, trial: AttentionTrial) -> None:
        self._trial = trial
        self._waiting: dict[_Question, dict[AttentionChoice, AttentionSample]] = defaultdict(dict)
        self._launched: list[
            tuple[_Question, list[AttentionChoice], Callable[[], list[list[SampleError]]]]
        ] = []

    def add(self, choice: AttentionChoice, sample: AttentionSample, question: _Question) -> None:
        batch = self._waiting[question]
        batch[choice] = sample
        if len(batch) * (sample.q.nbytes + 2 * sample.k.nbytes) >= _BATCH_BYTES:
            self._launch(question)

    def _launch(self, question: _Question) -> None:
        batch, (kernels, scale, noise, _) = self._waiting.pop(question), question
        read = self._trial.beside_stock(kernels, [*batch.values()], scale, noise)
        self._launched.append((question, [*batch], read))

    def launch_all(self) -> int:
        """Returns how many batches had been launched before."""
        earlier = len(self._launched)
        for question in [*self._waiting]:
            self._launch(question)
        return earlier

    def judge(self, most: int | None = None) -> list[Verdict]:
        """Tells the layers of the first batches, or of all, their verdicts, and returns those on
        what ran. It waits for the card to try them."""
        self.launch_all()
        launched, ran = self._launched[:most], []
        del self._launched[:most]
        for question, choices, read in launched:
            for choice, (stock, *errors) in zip(choices, read(), strict=True):
                pairs = zip(question.kernels, errors, strict=True)
                ran += choice.settle({each.sums: Verdict.of(x, stock) for each, x in pairs})
        return ran


class AttentionChoice:
    """An arithmetic that has failed is not tried again in the sampling."""

    def __init__(self, precision: Precision, layer: Hashable, noise: WeightNoise) -> None:
        self._precision, self._layer, self._noise = precision, layer, noise
        #: Whether ``within_limit`` has refused all of its ways.
        self.is_over_limit = False
        #: While a trial has not been judged, it has the kernel that runs meanwhile, or None.
        self._meanwhile: list[Fp16AttentionKernels | None] = []
        self._sums: list[Fp16AttentionKernels] | None = None
        #: For each rule and arithmetic, the round in which it last passed, or None if it failed.
        self._passed: dict[tuple[str, str], int | None] = {}
        #: The ways that ``within_limit`` has found well within it.
        self._has_room: set[str] = set()

    def fp16_sums(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Fp16AttentionKernels]:
        """Returns the kernels with fp16 sums that take the call and gain on it, fastest first."""
        if self._sums is None:
            self._sums = faster_sums(q.device, v.dtype, q.shape[3], min(q.shape[1], k.shape[1]))
        is_taken = self._sums and not Fp16Problem.of(q, k, v, q).limit()
        return {each.sums: each for each in self._sums} if is_taken else {}

    def _left(self, rule: str, ways: Mapping[str, _Way]) -> Iterator[tuple[str, _Way, bool]]:
        """Yields the ways that may run under this rule, and whether each must be tried first."""
        for name, attend in ways.items():
            if (passed := self._passed.get((rule, name), 0)) is not None:
                is_due = passed < self._precision.round and may_wait()
                if passed or is_due:
                    yield name, attend, is_due

    def within_promise(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, out: Tensor | None
    ) -> Tensor | None:
        """Returns the result of the fastest kernel that is as accurate as stock, if any is. It is
        in the bytes of ``out``, if that is given."""
        precision = self._precision
        if not (precision.is_auto and may_pass(v.dtype, any(self._noise))):
            return None
        while not self._meanwhile:
            ways = [*self._left("promise", self.fp16_sums(q, k, v))]
            if not ways or not ways[0][2]:
                break
            with allocation_graph.paused():
                self._try([kernels for _, kernels, _ in ways], q, k, v, scale)
        if chosen := self._meanwhile[0] if self._meanwhile else ways and ways[0][1]:
            precision.has_risked = True
            return chosen(q, k, v, scale, out)
        return None

    def _try(
        self, left: list[Fp16AttentionKernels], q: Tensor, k: Tensor, v: Tensor, scale: float | None
    ) -> None:
        precision = self._precision
        waits = q.shape[1] > _LONG_TOKENS or not precision.may_repeat
        # Operands in bf16 often leave no room for a score's rounding, which then waits its turn.
        has_room = q.dtype == torch.float16 or any(self._noise) or left[0].sums == "values"
        is_likely = waits or has_room or self._passed.get(("promise", left[0].sums))
        tried = left[: 1 if is_likely else 2]
        self._meanwhile = [tried[-1] if is_likely or len(tried) > 1 else None]
        batches = AttentionBatches(precision.trial) if waits else precision.attention_batches
        layout = tuple((x.shape, x.dtype, x.device) for x in (q, k))
        question = _Question((*tried,), scale, self._noise, layout)
        batches.add(self, precision.trial.sample(q, k, v), question)
        if waits:
            precision.expect_finite(batches.judge())

    def settle(self, verdicts: Mapping[str, Verdict]) -> list[Verdict]:
        """Takes a trial's verdicts, fastest first, and returns that on what ran meanwhile."""
        tally, ran = self._precision.findings.attention, self._meanwhile.pop()
        tally.take(self._layer, "stock")
        for name, verdict in reversed([*verdicts.items()]):
            if verdict.ratio <= PROMISE:
                self._passed["promise", name] = self._precision.round
                tally.take(self._layer, name, verdict.error.overall, verdict.ratio)
            else:
                self._passed["promise", name] = None
                tally.refuse(verdict.ratio)
        return [verdicts[ran.sums]] if ran else []

    def within_limit(
        self, ways: Mapping[str, Attend], q: Tensor, k: Tensor, v: Tensor, scale: float | None
    ) -> tuple[str, Tensor] | None:
        """Returns the name and the result of the first way whose error is within the limit."""
        precision = self._precision
        for name, attend, is_due in self._left("limit", ways):
            if not is_due:
                result = attend(q, k, v, scale)
            else:
                with allocation_graph.paused():
                    result, read = precision.trial.of_kernel(attend, q, k, v, scale)
                self._passed["limit", name] = precision.round
                check = partial(self._is_within_limit, name, read)
                # Waiting lets the card run dry, so a layer that had room to spare does not.
                has_room = name in self._has_room or precision.expects_room((self._layer, name))
                if has_room and precision.may_repeat:
                    precision.late_checks.append(check)
                elif not check():
                    del result
                    continue
            precision.has_risked = True
            return name, result
        self.is_over_limit = True
        return None

    def _is_within_limit(self, name: str, read: Callable[[], float]) -> bool:
        tally, error = self._precision.findings.int8_attention, read()
        if error > INT8_LIMIT:
            self._passed["limit", name] = None
            tally.take(self._layer, "stock")
            tally.refuse(error)
            return False
        tally.take(self._layer, name, error)
        if error <= _ROOMY_SHARE * INT8_LIMIT:
            self._has_room.add(name)
            self._precision.note_room((self._layer, name))
        return True
