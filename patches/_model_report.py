"""Which path each quantized layer of a model takes, and why."""

from __future__ import annotations

import logging
from collections import Counter

import torch

from ._records import running_server

_logger = logging.getLogger("halo")


class ModelReport:
    """Holds what patching planned at first, and then what each layer's last call did."""

    def __init__(self) -> None:
        #: By layer name. Begins "Halo" or "stock".
        self.paths: dict[str, str] = {}
        #: The id of the node that patched the model, if a node did.
        self.owner: str | None = None
        self._published = ""

    def note(self, name: str, path: str) -> None:
        if not torch.compiler.is_compiling():
            self.paths[name] = path

    @property
    def counts(self) -> dict[str, int]:
        """How many layers take each path."""
        return dict(sorted(Counter(self.paths.values()).items()))

    @property
    def active(self) -> bool:
        return any(path.startswith("Halo") for path in self.paths.values())

    @property
    def summary(self) -> str:
        if not self.paths:
            return "The model has no quantized linear layers, so it passes through unchanged."
        return "\n".join(
            f"{count} layer{'s' * (count != 1)}: {path}" for path, count in self.counts.items()
        )

    def publish(self) -> None:
        """Shows the summary on the node, and logs it if it has changed."""
        summary = self.summary
        if summary != self._published:
            self._published = summary
            level = logging.INFO if self.active else logging.WARNING
            _logger.log(level, "Halo: %s", summary.replace("\n", "; "))
        server = running_server()
        if self.owner and server is not None and server.client_id is not None:
            server.send_progress_text(summary, self.owner, server.client_id)


def stock(reason: str) -> str:
    return f"stock, because {reason}"
