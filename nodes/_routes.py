"""The pack's one route: the records of recent calls, read-only."""

from aiohttp import web

from ..patches import records


async def _get_records(request: web.Request) -> web.Response:
    return web.json_response(records.history(request.query.get("prompt_id")))


def add_routes() -> None:
    if (server := records.running_server()) is not None:
        server.routes.get("/halo/records")(_get_records)
