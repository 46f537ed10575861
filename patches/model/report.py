"""Which path a model's attention, its blocks and its quantized layers take, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...kernels_native.tokens import describe_sdpa
from ..records import ModelRecord, publish_model


class Path(NamedTuple):
    #: Halo's kernels, as in "int8 on mma", or None for ComfyUI's own code.
    kernels: str | None
    #: Why ComfyUI's code runs, or why a feed-forward block runs layer by layer.
    reason: str | None = None
    is_tiled: bool = False
    is_fused: bool = False

    def __str__(self) -> str:
        if self.kernels is None:
            return f"stock, because {self.reason}"
        if self.reason:
            return f"Halo {self.kernels}, layer by layer, because {self.reason}"
        if self.is_fused:
            return f"Halo {self.kernels}, in fused blocks"
        return f"Halo {self.kernels}" + ", in tiled feed-forward blocks" * self.is_tiled


def stock(reason: str | None) -> Path:
    return Path(None, reason)


REPLACED = stock("another node replaces the layer")
# ``comfy.ops.linear_input_act`` reads a layer's weight and never calls it.
_NOT_CALLED = stock("the model did not call the layer: it used the weight itself, or had no need")
FULL_PRECISION_BY_DESIGN = stock("the checkpoint asks for full precision")
STOCK_IS_FASTER = stock("ComfyUI's own code is faster here")
#: No fallbacks: nothing that the user could change would put these layers on the kernels.
_AS_INTENDED = (_NOT_CALLED, FULL_PRECISION_BY_DESIGN, STOCK_IS_FASTER)


@dataclass(eq=False)
class Entry:
    """One layer's line. Compiled code sets ``ran`` too: torch.compile replays the assignment."""

    planned: Path
    #: What its last call did.
    ran: Path | None = None
    #: Why the kernels gave up on it. Stock then runs it for the rest of the sampling.
    failure: str | None = None
    #: Set during a call of its block that ComfyUI's own code makes faster.
    is_bypassed: bool = False


@dataclass(eq=False)
class BlockEntry:
    """One transformer block's line."""

    model: str
    #: Why it cannot be fused at all, or why its last call was not.
    reason: str | None = None
    #: How many of its layers its last call converted to int8.
    converted: int = 0

    def __str__(self) -> str:
        if self.reason:
            return f"layer by layer, because {self.reason}"
        return "fused" + f", each with {self.converted} layers converted to int8" * (
            self.converted > 0
        )


@dataclass(eq=False)
class AttentionLine:
    """What was asked for, and what the calls of the last sampling did."""

    mode: str = "unchanged"
    #: Why no call comes to Halo.
    obstacle: str | None = None
    exact_on: torch.device | None = None
    #: Whose kernel ran.
    int8: str | None = None
    not_int8: str | None = None
    #: Why some calls were left to ComfyUI.
    left: str | None = None
    failure: str | None = None
    #: Set during a call of a block that ComfyUI's own code makes faster.
    is_bypassed: bool = False

    def begin(self, obstacle: str | None) -> None:
        self.obstacle = obstacle
        self.exact_on = self.int8 = self.not_int8 = self.left = self.failure = None

    def __str__(self) -> str:
        if reason := self.obstacle or self.failure:
            return f"unchanged, because {reason}"
        facts = [
            self.int8 and f"int8 on {self.int8}",
            f"exact on {describe_sdpa(self.exact_on)}" if self.exact_on else None,
            self.not_int8 and f"not int8 where {self.not_int8}",
            self.left and f"unchanged where {self.left}",
        ]
        return ", and ".join(filter(None, facts)) or self.mode


class ModelReport:
    """Holds what patching planned at first, and then what ran."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.blocks: dict[str, BlockEntry] = {}
        self.attention = AttentionLine()
        #: Why no block is fused for the rest of the sampling.
        self.block_failure: str | None = None
        #: Sentences about the whole model, each once.
        self.notices: dict[str, None] = {}
        #: The id of the node that patched the model, or AUTOMATIC.
        self.owner: str | None = None

    def _current(self) -> dict[str, Path]:
        has_run = any(entry.ran for entry in self.entries.values())
        return {
            name: entry.ran or (_NOT_CALLED if has_run and entry.planned.kernels else entry.planned)
            for name, entry in self.entries.items()
        }

    @property
    def paths(self) -> dict[str, str]:
        """By layer name. Each begins "Halo" or "stock"."""
        return {name: str(path) for name, path in self._current().items()}

    @property
    def counts(self) -> dict[str, int]:
        """How many layers take each path."""
        return dict(sorted(Counter(self.paths.values()).items()))

    @property
    def active(self) -> bool:
        return (
            any(path.kernels for path in self._current().values())
            or any(block.reason is None for block in self.blocks.values())
            or self.attention.obstacle is None
        )

    @property
    def summary(self) -> str:
        blocks = Counter((block.model, str(block)) for block in self.blocks.values())
        lines = [f"{n} layer{'s' * (n != 1)}: {path}" for path, n in self.counts.items()]
        lines += [f"{n} {of} block{'s' * (n != 1)}: {path}" for (of, path), n in blocks.items()]
        if not (self.entries or self.active):
            lines += ["The model has no quantized linear layers, so it passes through unchanged."]
        return "\n".join([*lines, f"Attention: {self.attention}", *self.notices])

    def publish(self, has_run: bool = False) -> None:
        paths = self._current().values()
        reasons = [p.reason for p in paths if p.kernels is None and p not in _AS_INTENDED]
        reasons += [self.block_failure, self.attention.failure]
        fallbacks = tuple(dict.fromkeys(filter(None, reasons)))
        publish_model(ModelRecord(self.summary, self.active, fallbacks, has_run), self.owner)
