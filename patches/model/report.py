"""Which path each quantized layer of a model takes, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..records import ModelRecord, publish_model


class Path(NamedTuple):
    #: Halo's kernels, as in "int8 on mma", or None for ComfyUI's own code.
    kernels: str | None
    #: Why ComfyUI's code runs, or why a feed-forward block runs layer by layer.
    reason: str | None = None
    is_tiled: bool = False

    def __str__(self) -> str:
        if self.kernels is None:
            return f"stock, because {self.reason}"
        if self.reason:
            return f"Halo {self.kernels}, layer by layer, because {self.reason}"
        return f"Halo {self.kernels}" + ", in tiled feed-forward blocks" * self.is_tiled


def stock(reason: str | None) -> Path:
    return Path(None, reason)


REPLACED = stock("another node replaces the layer")
# ``comfy.ops.linear_input_act`` reads a layer's weight and never calls it.
_NOT_CALLED = stock("the model did not call the layer: it used the weight itself, or had no need")
FULL_PRECISION_BY_DESIGN = stock("the checkpoint asks for full precision")
#: No fallbacks: nothing that the user could change would put these layers on the kernels.
_AS_INTENDED = (_NOT_CALLED, FULL_PRECISION_BY_DESIGN)


@dataclass(eq=False)
class Entry:
    """One layer's line. Compiled code sets ``ran`` too: torch.compile replays the assignment."""

    planned: Path
    #: What its last call did.
    ran: Path | None = None


class ModelReport:
    """Holds what patching planned at first, and then what ran."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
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
        return any(path.kernels for path in self._current().values())

    @property
    def summary(self) -> str:
        if not self.entries:
            return "The model has no quantized linear layers, so it passes through unchanged."
        return "\n".join(
            f"{count} layer{'s' * (count != 1)}: {path}" for path, count in self.counts.items()
        )

    def publish(self, has_run: bool = False) -> None:
        paths = self._current().values()
        reasons = [p.reason for p in paths if p.kernels is None and p not in _AS_INTENDED]
        fallbacks = tuple(dict.fromkeys(filter(None, reasons)))
        publish_model(ModelRecord(self.summary, self.active, fallbacks, has_run), self.owner)
