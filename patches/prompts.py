"""Recent prompts, as ComfyUI's queue and Halo's records know them, for the editor to show."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from comfy_execution.graph_utils import is_link

from . import records
from .automatic import Rewritten

_Records = dict[str, list[dict[str, Any]]]


def recent(queue: Any, prompt_id: str | None, workflow_id: str | None) -> list[dict[str, Any]]:
    """Oldest first, and the running one last. An id that is None matches any."""
    with queue.mutex:
        # With no function to map them through, ComfyUI would copy whole workflows.
        ended = queue.get_history(max_items=records.MAX_PROMPTS, map_function=lambda entry: entry)
        running = [{"prompt": item} for item in queue.get_current_queue_volatile()[0]]
    made: dict[int, _Records] = {}
    described = [_described(entry, made) for entry in (*ended.values(), *running)]
    return [
        each
        for each in described
        if prompt_id in (None, each["prompt_id"]) and workflow_id in (None, each["workflow_id"])
    ]


def _described(entry: dict[str, Any], made: dict[int, _Records]) -> dict[str, Any]:
    """``made`` holds, by a node's signature, the records of its latest run."""
    _, prompt_id, graph, *_ = entry["prompt"]
    messages = dict((entry.get("status") or {}).get("messages", ()))
    error = messages.get("execution_error")
    if "status" not in entry:
        status = "running"
    elif "execution_interrupted" in messages:
        status = "cancelled"
    else:
        status = "error" if error else "success"
    cached = [key for key in messages.get("execution_cached", {}).get("nodes", ()) if key in graph]
    own = {
        "calls": records.history(prompt_id).get(prompt_id, []),
        "models": records.models(prompt_id),
    }

    signature = _signatures(graph)
    ran = {record["node"] for kind in own.values() for record in kind} & set(graph)
    reused: _Records = {kind: [] for kind in own}
    for key in sorted(_with_ancestors(graph, cached) - ran):
        for kind, found in made.get(signature(key), {}).items():
            reused[kind] += [record | {"node": key} for record in found]
    for key in ran:
        made[signature(key)] = {kind: [r for r in own[kind] if r["node"] == key] for kind in own}

    outputs = entry.get("outputs", {}) | records.outputs(prompt_id)
    return own | {
        "prompt_id": prompt_id,
        "workflow_id": records.workflow_id(entry["prompt"]),
        "status": status,
        "automatic": isinstance(graph, Rewritten),
        "error": error and {"node": error["node_id"], "message": error["exception_message"]},
        "nodes": {key: _named(node) for key, node in graph.items()},
        "cached": cached,
        "outputs": {
            key: output
            for key, output in outputs.items()
            if key in graph and graph[key]["class_type"].startswith("Halo")
        },
        "reused": reused,
    }


def _sources(graph: dict[str, Any], key: str) -> Iterator[tuple[str, list[Any]]]:
    inputs = graph[key].get("inputs", {})
    return ((name, link) for name, link in inputs.items() if is_link(link) and link[0] in graph)


def _with_ancestors(graph: dict[str, Any], keys: list[str]) -> set[str]:
    """ComfyUI may have dropped a decode's frames, and still hold what was made from them."""
    found, pending = set(), list(keys)
    while pending:
        if (key := pending.pop()) not in found:
            found.add(key)
            pending += (link[0] for _, link in _sources(graph, key))
    return found


def _signatures(graph: dict[str, Any]) -> Callable[[str], int]:
    """Equal for nodes with the same inputs all the way up, as ComfyUI's cache has it."""
    known: dict[str, int] = {}

    def signature(key: str) -> int:
        if key not in known:
            known[key] = 0  # ends a cycle
            kind, inputs = graph[key]["class_type"], dict(graph[key].get("inputs", {}))
            inputs |= {name: (signature(link[0]), link[1]) for name, link in _sources(graph, key)}
            identity = key if kind.startswith("HaloPatch") else None  # their outputs carry it
            known[key] = hash((kind, identity, type(graph), repr(sorted(inputs.items()))))
        return known[key]

    return signature


def _named(node: dict[str, Any]) -> dict[str, str]:
    match node:
        case {"_meta": {"title": str(title)}}:
            return {"class_type": node["class_type"], "title": title}
    return {"class_type": node["class_type"], "title": node["class_type"]}
