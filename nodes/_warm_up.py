"""Starts the warm-up when a prompt is queued, so that it hides behind loading and sampling.

A patch node would be too late for that: ComfyUI may well run it just before the decode.
"""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import comfy.model_management as management
import torch
from aiohttp import web

from ..kernels_native import dispatch, settings
from ..patches import automatic

#: A timing takes a moment, in which the running prompt may ask for more.
_LEFT_FOR_THE_PROMPT = 3 << 30


def install(server: Any) -> None:
    """Call it after automatic mode's, whose mark is then on the prompt."""

    async def add_handler(app: web.Application) -> None:
        server.add_on_prompt_handler(_on_prompt)

    server.app.on_startup.append(add_handler)


def _on_prompt(body: Any) -> Any:
    match body:
        case {"prompt": dict(graph)} if _uses_halo(graph, body.get("extra_data")):
            with contextlib.suppress(settings.SettingError):  # the node reports it
                device = management.get_torch_device()
                dispatch.warm_up(device, partial(_spare_bytes, device))
    return body


def _spare_bytes(device: torch.device) -> int:
    return int(management.get_free_memory(device)) - _LEFT_FOR_THE_PROMPT


def _uses_halo(graph: dict[str, Any], extra_data: Any) -> bool:
    return automatic.is_marked(extra_data) or any(map(_is_ours, graph.values()))


def _is_ours(node: Any) -> bool:
    return isinstance(node, dict) and str(node.get("class_type")).startswith("Halo")
