"""One decode or encode on the engine: checks, planning, progress, retries and the record."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch
from torch import Tensor

from ..engine.batches import group_size, run_in_groups
from ..engine.plan import Call, Plan, lowest_size, output_size
from ..engine.program import Conv, Size
from ..engine.run import Destination
from ..kernels_native import _loader
from ..kernels_native._frames import ValueMap
from . import _foreign, _guard, _memory, _targets
from ._options import Options
from ._records import CallRecord, publish
from ._weights import HostWeights
from .families.reader import Family, Half, Stock, Unrecognised

_PROGRESS_STEPS = 100


class Declined(Exception):
    """The host's own code must run instead. The message says why."""


@dataclass
class Patch:
    """What a patched VAE knows of itself; its ``halo`` attribute."""

    stock: Any
    options: Options
    family: Family | None
    #: Why there is no family.
    reason: str = ""
    #: The id of the node that made it.
    owner: str | None = None
    #: Those of the model's layers when it was read.
    padding_modes: dict[str, str] = field(default_factory=dict)

    @property
    def active(self) -> bool:
        return self.family is not None

    @property
    def summary(self) -> str:
        if self.family is None:
            return f"Not patched: {self.reason}. ComfyUI's own code runs."
        facts = self.stock.device, self.stock.vae_dtype, self.options.budget_bytes
        if reason := _targets.slower_than_stock(*facts):
            return f"{self.family.name}: ComfyUI's own code runs, because {reason}."
        for theirs, ours in (("decode", "encode"), ("encode", "decode")):
            if isinstance(half := getattr(self.family, theirs), Stock):
                return (
                    f"{self.family.name}: {ours} runs on Halo. "
                    f"ComfyUI's own {theirs} runs, because {half.reason}."
                )
        return f"{self.family.name}: decode and encode run on Halo."

    def half(self, operation: str) -> Half:
        if self.family is None:
            raise Declined(self.reason)
        half = self.family.decode if operation == "decode" else self.family.encode
        if isinstance(half, Stock):
            raise Declined(half.reason)
        return half

    def run_stock(
        self, operation: str, x: Tensor, reason: str, work: Callable[[], Tensor]
    ) -> Tensor:
        start = time.perf_counter()
        result = work()
        name = self.family.name if self.family else "VAE"
        timing = (tuple(x.shape), "", time.perf_counter() - start, 0, self.options.budget_bytes)
        record = CallRecord(operation, name, "stock", "", "", *timing, (reason,), ran_stock=True)
        publish(record, self.owner)
        return result


def describe(
    patch: Patch, operation: str, x: Tensor, device: torch.device, dtype: torch.dtype
) -> tuple[Call, Tensor, list[str]]:
    """The call for a method's argument, its input as ``[N, T, H, W, C]``, and any fallbacks."""
    half = patch.half(operation)
    assert patch.family is not None
    try:
        given, x = list(x.shape), half.enter(x)
    except Unrecognised as error:
        raise Declined(str(error)) from None
    what, channels = "latent" if operation == "decode" else "clip", half.program.input.channels
    if x.dim() != 5 or x.shape[1] != channels:
        raise ValueError(
            f"This {what} has shape {given}, but the {patch.family.name} VAE takes "
            f"[batch, {half.probe[0]}, {'frames, ' * (len(half.probe) == 4)}height, width]."
            + (" It was probably made for another model." if operation == "decode" else "")
        )
    size = Size(*x.shape[2:])
    frames, *sides = lowest_size(half.program, size)
    reflects = any(isinstance(s, Conv) and s.border == "reflect" for s in half.program.stages)
    if not x.numel() or frames < 1 or min(sides) < 1 + reflects:
        raise ValueError(f"This {what} is too small to {operation}: its shape is {given}.")
    if reason := _targets.slower_than_stock(device, dtype, patch.options.budget_bytes):
        raise Declined(reason)
    precision = patch.options.precision_of(operation)
    target, notes = _targets.choose(half.program, device, dtype, precision)
    return Call(half.program, size, group_size(len(x)), target), x.movedim(1, -1), notes


@dataclass
class Work:
    patch: Patch
    operation: str
    model: torch.nn.Module
    device: torch.device
    dtype: torch.dtype
    argument: Tensor
    start: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        facts = self.patch, self.operation, self.argument, self.device, self.dtype
        self.call, self.clips, self.notes = describe(*facts)
        if self.operation == "decode" and not self.clips.isfinite().all():
            raise ValueError(
                "The latent holds NaN or infinite values, so there is no picture to decode. They "
                "come from the sampler or the diffusion model, not from the VAE."
            )

    @property
    def result_shape(self) -> tuple[int, ...]:
        """``[N, T, H, W, C]``."""
        program = self.call.program
        return len(self.clips), *output_size(program, self.call.size), program.output.channels

    def run(
        self,
        grant: _memory.Grant,
        destination: Callable[[bool], Destination],
        input_values: ValueMap = ValueMap(),  # noqa: B008
    ) -> None:
        """``destination`` is asked for each attempt, and told whether its result is final."""
        half, plan = self.patch.half(self.operation), grant.plan
        if problem := _foreign.in_layers(self.model, self.operation, self.patch.padding_modes):
            raise Declined(problem)
        if problem := _guard.disagreement(
            self.model, self.operation, half, plan.target, self.device
        ):
            raise Declined(f"Halo misreads this VAE: {problem}")
        call, weights = self.call, HostWeights(self.model, self.device, self.dtype, half.derived)
        clips = half.prepare(self.clips.movedim(-1, 1), self.device, self.dtype).movedim(1, -1)
        safest, progress = _targets.safest(call.target), _progress()
        while True:
            ends = clips, destination(call.target == safest), input_values
            try:
                finite = run_in_groups(plan, weights, self.device, *ends, progress)
            except Exception as error:
                smaller = _memory.smaller(call, plan) if _memory.is_out_of_memory(error) else None
                if smaller is None:
                    raise
                self.notes.append("memory ran out, so a smaller plan was run")
            else:
                if finite or call.target == safest:
                    break
                self.notes.append(
                    "a value overflowed fp16, so the call was redone in the VAE's dtype"
                )
                call = call._replace(target=safest)
                budget = self.patch.options.budget_bytes
                smaller = _memory.plan_in_free_memory(call, self.device, budget).plan
            plan = smaller
            management.soft_empty_cache()
            _memory.check_ram(plan, 0, self.operation)
        if not finite:
            self.notes.append(f"the result is not finite in {self.dtype}")
        progress(1.0)
        self._publish(plan, max(grant.limit, plan.bytes))

    def _publish(self, plan: Plan, budget: int) -> None:
        assert self.patch.family is not None
        backend = plan.target.backend
        record = CallRecord(
            self.operation,
            self.patch.family.name,
            backend.name,
            _loader.route(self.device.index) if backend.is_native else "",
            "fp16_accumulate" if plan.target.half_accumulate else "full",
            tuple(self.argument.shape),
            str(plan),
            time.perf_counter() - self.start,
            plan.bytes,
            budget,
            tuple(self.notes),
            ran_stock=False,
        )
        publish(record, self.patch.owner)


def _progress() -> Callable[[float], None]:
    bar, shown = comfy.utils.ProgressBar(_PROGRESS_STEPS), 0

    def update(done: float) -> None:
        nonlocal shown
        management.throw_exception_if_processing_interrupted()
        if int(done * _PROGRESS_STEPS) > shown:
            shown = int(done * _PROGRESS_STEPS)
            bar.update_absolute(shown)

    return update
