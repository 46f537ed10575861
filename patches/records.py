"""What each patched call did: one log line, a bounded history, and a message to the editor."""

import logging
import sys
import threading
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any

from comfy_execution.utils import get_executing_context

from ..kernels_native.util import GIB

EVENT = "halo.record"
MAX_PROMPTS = 64
MAX_RECORDS_PER_PROMPT = 64

_logger = logging.getLogger("halo")
_lock = threading.Lock()  # calls run on ComfyUI's worker thread, and the route on its event loop
_history: dict[str, deque[dict[str, Any]]] = {}


@dataclass(frozen=True)
class CallRecord:
    """One decode or encode."""

    operation: str  #: "decode" or "encode"
    family: str
    backend: str
    route: str  #: how the kernels were compiled
    precision: str
    shape: tuple[int, ...]  #: of the input
    plan: str
    seconds: float
    peak_bytes: int
    budget_bytes: int
    fallbacks: tuple[str, ...]  #: each with its reason
    ran_stock: bool
    tiles: int = 0  #: how many were blended; 0 for an exact result

    def __str__(self) -> str:
        call = f"{self.family} {self.operation} {'x'.join(map(str, self.shape))}"
        if self.ran_stock:
            facts = [f"{call} ran ComfyUI's own code in {self.seconds:.2f} s"]
        else:
            memory = f"peak {self.peak_bytes / GIB:.2f} GiB"
            if self.budget_bytes:
                memory += f" of {self.budget_bytes / GIB:.2f}"
            kernels = f"{self.backend} ({self.route})" if self.route else self.backend
            facts = [f"{call} in {self.seconds:.2f} s", kernels, self.precision, memory, self.plan]
        return "; ".join(" ".join(fact.split()) for fact in (*facts, *self.fallbacks) if fact)


def publish(record: CallRecord, owner: str | None, is_warning: bool = False) -> None:
    """Report a call. `owner` is the id of the patch node that made the VAE, if a node did."""
    is_warning = is_warning or record.ran_stock or record.tiles > 0
    _logger.log(logging.WARNING if is_warning else logging.INFO, "Halo: %s", record)

    context = get_executing_context()
    prompt_id = context.prompt_id if context else ""
    entry = asdict(record) | {
        "prompt_id": prompt_id,
        "node": context.node_id if context else None,
        "owner": owner,
    }
    with _lock:
        _history.setdefault(prompt_id, deque(maxlen=MAX_RECORDS_PER_PROMPT)).append(entry)
        if len(_history) > MAX_PROMPTS:
            del _history[next(iter(_history))]

    server = running_server()
    if server is not None and server.client_id is not None:
        server.send_sync(EVENT, entry, server.client_id)


def history(prompt_id: str | None = None) -> dict[str, list[dict[str, Any]]]:
    """The kept records by prompt id, oldest first. Calls made outside a prompt are under ""."""
    with _lock:
        return {key: list(kept) for key, kept in _history.items() if prompt_id in (None, key)}


def latest() -> dict[str, Any] | None:
    """The newest record of the prompt that is running."""
    context = get_executing_context()
    with _lock:
        kept = _history.get(context.prompt_id if context else "")
        return kept[-1] if kept else None


def running_server() -> Any:
    """ComfyUI's PromptServer, or None in a script."""
    # Importing `server` would load all of ComfyUI's nodes into a script that has no use for them.
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
