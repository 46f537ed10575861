"""The pack's routes, all read-only (docs/operating.md)."""

from typing import Any

from aiohttp import web

from ..patches import automatic, prompts, records


def add_routes(server: Any) -> None:
    @server.routes.get("/halo/records")
    async def get_records(request: web.Request) -> web.Response:
        return web.json_response(records.history(request.query.get("prompt_id")))

    @server.routes.get("/halo/automatic")
    async def get_automatic(request: web.Request) -> web.Response:
        return web.json_response(automatic.state(server))

    @server.routes.get("/halo/prompts")
    async def get_prompts(request: web.Request) -> web.Response:
        ids = request.query.get("prompt_id"), request.query.get("workflow_id")
        try:
            limit = _count(request, "limit", records.MAX_PROMPTS)
        except ValueError as error:
            return _refusal(error)
        return web.json_response(prompts.recent(server.prompt_queue, *ids)[-limit:])


def _count(request: web.Request, name: str, default: int | None = None) -> int:
    text = request.query.get(name, str(default or ""))
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{name} is {text!r}; give a whole number from 1")
    return int(text)


def _refusal(error: Exception) -> web.Response:
    return web.json_response({"error": str(error)}, status=400)
