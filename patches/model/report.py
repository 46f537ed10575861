"""Which path a model's blocks, its attention and its quantized layers take, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...engine.blocks import LayerForm, Lend, LinearCall
from ...kernels_native.tokens import describe_sdpa
from ..quantized import ASKS_FOR_FULL_PRECISION
from ..records import ModelRecord, publish_model
from .operands import HAS_NATIVE_GEMM
from .precision import Findings


class Options(NamedTuple):
    """The keywords of ``patch_model``."""

    tile_feed_forward: bool = True
    attention: str = "exact"
    convert_to_int8: bool = False
    precision: str = "auto"

    @property
    def is_fast(self) -> bool:
        """Whether the user has traded some of the picture for speed."""
        return self.attention == "int8" or self.convert_to_int8


class Path(NamedTuple):
    #: Halo's kernels, as in "int8 on mma", or None for ComfyUI's own code.
    kernels: str | None
    #: Why ComfyUI's code runs.
    reason: str | None = None
    is_fused: bool = False

    @staticmethod
    def fused(kernels: str | None, form: LayerForm) -> Path:
        own = kernels if form.scales else "16 bits, as ComfyUI has them here"
        converted = {"int8": "int8", "fp16_sums": "fp16 sums"}.get(form.arithmetic)
        return Path(f"{converted}, converted on each call" if converted else own, is_fused=True)

    def __str__(self) -> str:
        if self.kernels is None:
            return f"stock, because {self.reason}"
        return f"Halo {self.kernels}" + ", in fused blocks" * self.is_fused


def stock(reason: str | None) -> Path:
    return Path(None, reason)


REPLACED = stock("another node replaces the layer")
# ``comfy.ops.linear_input_act`` reads a layer's weight and never calls it.
_NOT_CALLED = stock("the model did not call the layer: it used the weight itself, or had no need")
FULL_PRECISION_BY_DESIGN = stock(ASKS_FOR_FULL_PRECISION)
STOCK_IS_FASTER = stock(HAS_NATIVE_GEMM)
OUTSIDE_BLOCKS = stock("only a fused GEMM takes its format, and none ran the layer")
#: No fallbacks: nothing that the user could change would put these layers on the kernels.
_AS_INTENDED = (_NOT_CALLED, FULL_PRECISION_BY_DESIGN, STOCK_IS_FASTER, OUTSIDE_BLOCKS)
NO_GAIN = "its own code is faster at this size"
_DISAGREES = "its fused steps gave another result than its own ops"


@dataclass(eq=False)
class Entry:
    """One quantized layer's line. Compiled code sets ``ran`` too: it replays the assignment."""

    planned: Path
    #: The kernels that take its format, if any do.
    kernels: str | None = None
    #: Whether ComfyUI's own code is faster on many tokens.
    is_outrun: bool = False
    #: What its last call did.
    ran: Path | None = None
    #: Why the kernels gave up on it. Stock then runs it for the rest of the sampling.
    failure: str | None = None
    #: Its format, if only a plan decodes that.
    decoded: str | None = None

    def path(self, has_run: bool, may_be_fused: bool) -> Path:
        """What its last call did, or before any sampling what is planned."""
        if self.decoded and self.ran:
            return self.ran._replace(kernels=f"{self.decoded} in {self.ran.kernels}")
        if self.decoded and may_be_fused and not has_run:
            return Path(f"{self.decoded}, decoded on each call", is_fused=True)
        return self.ran or (_NOT_CALLED if has_run and self.planned.kernels else self.planned)


@dataclass(eq=False)
class BlockEntry:
    """One block's line."""

    kind: str
    #: Why it cannot be fused at all, or why its last call was not.
    fallback_reason: str | None = None
    has_run: bool = False
    #: The code that is called between its fused steps.
    around: tuple[str, ...] = ()
    #: How many of its layers are converted to int8, and how many run ComfyUI's own code.
    converted: int = 0
    left: int = 0
    disagrees: bool = False

    def describe(self, segments: Sequence[Any], plans: Sequence[Any]) -> None:
        """Takes the facts from the segments that a call ran, and from their plans."""
        targets = [op.target for each in plans for op in each.fused.plan.graph.ops]
        forms = [target.layer.form for target in targets if isinstance(target, Lend)]
        self.converted = sum(bool(form and form.is_converted) for form in forms)
        self.left = sum(isinstance(target, LinearCall) for target in targets)
        self.disagrees = any(each.fused is each.stock for each in plans)
        causes: dict[str, list[str]] = {}
        for each in (each for each in segments if each.around):
            name, cause = ("", each.around) if each.module is None else each.around.split(": ", 1)
            causes.setdefault(cause, []).append(name)
        self.around = tuple(
            cause
            if not names[0]
            else f"{names[0] if len(names) == 1 else f'{len(names)} parts'} ({cause})"
            for cause, names in causes.items()
        )

    def __str__(self) -> str:
        if reason := self.fallback_reason or (self.disagrees and _DISAGREES):
            return f"not fused as a whole, because {reason}"
        facts = [
            "fused" + f" around {' and '.join(self.around)}" * bool(self.around),
            self.converted and f"each with {self.converted} layers converted to int8",
            self.left and f"each with {count(self.left, 'layer')} on ComfyUI's own code",
        ]
        return ", ".join(filter(None, facts))  # type: ignore[arg-type]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(eq=False)
class AttentionLine:
    """What was asked for, and what the calls of the last sampling did."""

    mode: str = "unchanged"
    #: Why no call comes to Halo.
    fallback_reason: str | None = None
    exact_on: torch.device | None = None
    has_fp16_sums: bool = False
    #: What ran for ``attention="int8"``.
    int8: str | None = None
    not_int8: str | None = None
    #: Why some calls were left to ComfyUI.
    left: str | None = None
    failure: str | None = None

    def __str__(self) -> str:
        has_run = self.exact_on or self.int8 or self.has_fp16_sums
        if reason := self.fallback_reason or self.failure or (not has_run and self.left):
            return f"unchanged, because {reason}"
        facts = [
            self.int8,
            "with fp16 sums on Halo's kernel" * self.has_fp16_sums,
            f"exact on {describe_sdpa(self.exact_on)}" if self.exact_on else None,
            self.not_int8 and f"not int8 where {self.not_int8}",
            self.left and f"unchanged where {self.left}",
        ]
        return ", and ".join(filter(None, facts)) or self.mode


@dataclass(eq=False)
class Work:
    """The multiply-adds of the linear layers that a sampling ran, and of those that plans ran."""

    total: int = 0
    fused: int = 0


class ModelReport:
    """Holds what patching planned at first, and then what ran."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.entries: dict[str, Entry] = {}
        self.blocks: dict[str, BlockEntry] = {}
        self.attention, self.precision = AttentionLine(options.attention), Findings()
        #: Why no block is fused for the rest of the sampling.
        self.block_failure: str | None = None
        #: The work within blocks, and that of the embeddings and the final layer.
        self.inside, self.outside = Work(), Work()
        #: The most memory that a block's own ops would have held, and the most that a plan did.
        self.stock_bytes = self.plan_bytes = 0
        #: The largest workspace that CUDA graphs held.
        self.graph_bytes = 0
        self.has_run = False
        #: How the last sampling's LoRAs were applied.
        self.loras: list[str] = []
        #: What the last sampling did with CUDA graphs.
        self.graphs: list[str] = []
        #: Sentences about the whole model, each once.
        self.remarks: dict[str, None] = {}
        #: The id of the node that patched the model, or AUTOMATIC.
        self.owner: str | None = None

    def begin(self) -> None:
        """Forgets the last sampling."""
        self.attention, self.precision = AttentionLine(self.attention.mode), Findings()
        self.block_failure, self.has_run = None, True
        self.inside, self.outside = Work(), Work()
        self.stock_bytes = self.plan_bytes = self.graph_bytes = 0
        for entry in self.entries.values():
            entry.ran = entry.failure = None

    def note_peak(self, stock_bytes: int, plan_bytes: int) -> None:
        self.stock_bytes = max(self.stock_bytes, stock_bytes)
        self.plan_bytes = max(self.plan_bytes, plan_bytes)

    def _current(self) -> dict[str, Path]:
        may_be_fused = any(block.fallback_reason is None for block in self.blocks.values())
        return {name: each.path(self.has_run, may_be_fused) for name, each in self.entries.items()}

    @property
    def paths(self) -> dict[str, str]:
        """By layer name. Each begins "Halo" or "stock"."""
        return {name: str(path) for name, path in self._current().items()}

    @property
    def counts(self) -> dict[str, int]:
        """How many layers take each path."""
        return dict(sorted(Counter(self.paths.values()).items()))

    @property
    def is_wholly_fused(self) -> bool:
        """Whether every block is one plan, as far as is known."""
        blocks = (each for each in self.blocks.values() if each.fallback_reason != NO_GAIN)
        return not any(each.fallback_reason or each.around or each.disagrees for each in blocks)

    @property
    def fused_share(self) -> float:
        """Of the multiply-adds of the last sampling's linear layers."""
        return self.inside.fused / (self.inside.total + self.outside.total or 1)

    @property
    def active(self) -> bool:
        return (
            any(path.kernels for path in self._current().values())
            or any(block.fallback_reason is None for block in self.blocks.values())
            or self.inside.fused > 0
            or self.attention.fallback_reason is None
        )

    @property
    def notices(self) -> list[str]:
        """Says why an option that changes the picture has done nothing."""
        line, blocks, found = self.attention, self.blocks.values(), []
        if line.mode == "int8" and (line.fallback_reason or (self.has_run and not line.int8)):
            reason = line.fallback_reason or line.failure or line.not_int8 or line.left
            reason = (
                reason or "no call to ComfyUI's attention had the 2,048 keys from which it pays"
            )
            found.append(f'attention="int8" does nothing here, because {reason}.')
        if self.options.convert_to_int8 and not any(block.converted for block in blocks):
            paths = [str(path) for path in self._current().values()]
            if all(block.fallback_reason for block in blocks):
                reason = "it acts only in fused blocks"
            elif paths and all("int8" in path for path in paths):
                reason = "the model is in int8 already"
            else:
                reason = "no layer that may be converted is 1,024 wide and meets 2,048 tokens"
            if self.has_run or "1,024" not in reason:
                found.append(f"convert_to_int8 does nothing here, because {reason}.")
        return found

    @property
    def summary(self) -> str:
        ran = (
            each
            for each in self.blocks.values()
            if each.has_run or each.fallback_reason or not self.has_run
        )
        blocks = Counter((block.kind, str(block)) for block in ran)
        lines = [f"Fused: {int(100 * self.fused_share)}% of the linear layers' work"] * bool(
            self.inside.fused
        )
        lines += [f"{count(n, f'{kind} block')}: {path}" for (kind, path), n in blocks.items()]
        lines += [f"{count(n, 'layer')}: {path}" for path, n in self.counts.items()]
        if not (self.entries or self.active):
            lines += ["The model has no quantized linear layers, so it passes through unchanged."]
        lines += [
            *self.graphs,
            *self.loras,
            *self.precision.lines(),
            f"Attention: {self.attention}",
        ]
        return "\n".join([*lines, *self.notices, *self.remarks])

    def publish(self, has_run: bool = False) -> None:
        publish_model(self.record(has_run), self.owner)

    def record(self, has_run: bool) -> ModelRecord:
        paths = self._current().values()
        reasons = [p.reason for p in paths if p.kernels is None and p not in _AS_INTENDED]
        reasons += [self.block_failure, self.attention.failure, self.precision.fallback_reason]
        reasons += [_DISAGREES for block in self.blocks.values() if block.disagrees]
        fallbacks = tuple(dict.fromkeys(filter(None, reasons)))
        notices, is_fast = tuple(self.notices), self.options.is_fast
        return ModelRecord(self.summary, self.active, fallbacks, has_run, notices, is_fast)
