"""Keeps Halo's allocations out of the graph in which later ComfyUI records and replays its own.

That graph fails if memory runs out while it records, or if an allocation is freed in another scope
than its own. Self-tests, timings and retries do both.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import comfy.model_prefetch


def paused() -> AbstractContextManager[object]:
    """Pauses this thread's graph, if it has one. Pauses do not nest: the first to end resumes."""
    return getattr(comfy.model_prefetch, "pause_malloc_graph", nullcontext)()
