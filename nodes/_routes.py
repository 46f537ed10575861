"""The pack's one route: the records of recent calls, read-only."""

from aiohttp import web

from ..patches import _records


async def _get_records(request: web.Request) -> web.Response:
    return web.json_response(_records.history(request.query.get("prompt_id")))


def add_routes() -> None:
    if (server := _records.running_server()) is not None:
        server.routes.get("/halo/records")(_get_records)
