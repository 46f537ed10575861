"""Whether automatic mode is on, and the prompt handler that applies it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from ...kernels_native import settings
from .rewrite import rewrite

#: The editor registers it, and ComfyUI keeps it with the user's other settings.
_SETTING = "Halo.Automatic"

_log = logging.getLogger("halo")
_request: ContextVar[web.Request | None] = ContextVar("request", default=None)


def install(server: Any, classes: Mapping[str, Any]) -> None:
    """``classes`` is ComfyUI's table of nodes."""

    async def add_handler(app: web.Application) -> None:
        server.add_on_prompt_handler(partial(_on_prompt, server, classes))

    # By start-up every pack has added its handler, so each sees and edits the user's own graph.
    server.app.on_startup.append(add_handler)
    server.app.middlewares.append(_noting_request)


@web.middleware
async def _noting_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A prompt handler is not told whose prompt it is, and each user has settings."""
    token = _request.set(request)
    try:
        return await handler(request)
    finally:
        _request.reset(token)


def state(server: Any) -> dict[str, Any]:
    """For the user whose request is being served."""
    forced = settings.automatic()
    return {
        "enabled": _is_chosen(server) if forced is None else forced,
        "set_by": "setting" if forced is None else "HALO_AUTO",
        "vram_budget_gb": settings.vram_budget_gb(),
        "strict": settings.strict(),
    }


def _is_chosen(server: Any) -> bool:
    if (request := _request.get()) is None:
        return False
    try:
        server.user_manager.get_request_user_id(request)
    except KeyError:  # an API client of a server with several users need not be one of them
        return False
    return server.user_manager.settings.get_settings(request).get(_SETTING) is True


def _on_prompt(server: Any, classes: Mapping[str, Any], body: dict[str, Any]) -> dict[str, Any]:
    try:
        if "prompt" in body and state(server)["enabled"]:
            # ComfyUI does this next, and it can renumber the outputs of a retired loader.
            server.node_replace_manager.apply_replacements(body["prompt"])
            return body | {"prompt": rewrite(body["prompt"], classes)}
    except Exception as error:
        _log.warning(
            "Halo: automatic mode could not read this prompt (%r), so it is queued as it was. "
            "To run it on Halo, add Halo Patch VAE and Halo Patch Model.",
            error,
        )
    return body
