"""Lets one server serve several frontends: a cookie names a folder in its `frontends`."""

from pathlib import Path

import folder_paths
from aiohttp import web
from server import PromptServer

FRONTENDS = Path(folder_paths.base_path, "frontends")


@web.middleware
async def chosen_frontend(request, handler):
    if version := request.cookies.get("frontend"):
        folder = (FRONTENDS / Path(version).name).resolve()
        file = (folder / (request.path.lstrip("/") or "index.html")).resolve()
        if file.is_relative_to(folder) and file.is_file():
            return web.FileResponse(file)
    return await handler(request)


PromptServer.instance.app.middlewares.append(chosen_frontend)
NODE_CLASS_MAPPINGS = {}
