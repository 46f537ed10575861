"""Queue an API-format workflow, show its progress, and fetch what it made.

    python api_examples/client.py api_examples/compare.json

It needs aiohttp, which ComfyUI installs.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import re
import sys
import uuid
from pathlib import Path
from typing import Any

import aiohttp

_CANCEL_SECONDS = 3
_PLACE = ("filename", "subfolder", "type")


class Failure(Exception):
    """The message is for the user."""


def read_graph(workflow: Path) -> dict[str, Any]:
    try:
        graph = json.loads(workflow.read_bytes())  # UTF-8 or UTF-16, with or without a mark
    except ValueError as error:
        raise Failure(f"{workflow} is not JSON ({error}).") from None
    advice = "Open it in the editor, and save it with File > Export (API)."
    if isinstance(graph, dict) and isinstance(graph.get("nodes"), list):
        raise Failure(f"{workflow} is in the editor's format, not the API's. {advice}")
    if not isinstance(graph, dict) or not all(isinstance(node, dict) for node in graph.values()):
        raise Failure(f"{workflow} is not a workflow in API format. {advice}")
    return graph


async def run(session: aiohttp.ClientSession, graph: dict[str, Any], prompt_id: str) -> None:
    """Run a graph to its end."""
    request = {"prompt": graph, "prompt_id": prompt_id, "client_id": prompt_id}
    async with session.ws_connect("/ws", params={"clientId": prompt_id}, max_msg_size=0) as socket:
        response = await session.post("/prompt", json=request)
        reply = await response.json()
        if not response.ok or reply["node_errors"]:
            raise Failure(f"ComfyUI refused the workflow:\n{json.dumps(reply, indent=2)}")
        async for message in socket:
            if message.type != aiohttp.WSMsgType.TEXT:
                continue  # a preview image
            kind, data = message.json()["type"], message.json()["data"]
            if not isinstance(data, dict) or data.get("prompt_id") != prompt_id:
                continue
            if kind == "progress":
                print(f"node {data['node']}: {data['value']}/{data['max']}", flush=True)
            elif kind == "execution_error":
                node = f"{data['node_type']} (node {data['node_id']})"
                raise Failure(f"{node} failed: {data['exception_message']}")
            elif kind == "execution_interrupted":
                raise Failure("The workflow was cancelled.")
            elif kind == "executing" and data["node"] is None:
                return
    raise Failure("ComfyUI closed the connection.")


def free_path(folder: Path, name: str) -> Path:
    """One that this system can hold, and that no earlier output has."""
    encoding = sys.getfilesystemencoding()
    name = name.encode(encoding, "replace").decode(encoding)
    wanted = folder / re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", name)
    others = (wanted.with_stem(f"{wanted.stem} ({n})") for n in itertools.count(2))
    return next(path for path in itertools.chain([wanted], others) if not path.exists())


async def fetch(session: aiohttp.ClientSession, prompt_id: str, folder: Path) -> None:
    response = await session.get("/halo/records", params={"prompt_id": prompt_id})
    for record in (await response.json()).get(prompt_id, []) if response.ok else []:
        print(json.dumps(record))

    outputs = (await (await session.get(f"/history/{prompt_id}")).json())[prompt_id]["outputs"]
    folder.mkdir(parents=True)
    (folder / "outputs.json").write_text(json.dumps(outputs, indent=2))
    # Each kind of node has a key of its own: images, audio, latents, 3d, gifs...
    for kind, values in (pair for output in outputs.values() for pair in output.items()):
        for value in values:
            if kind == "text":
                print(value)
            elif isinstance(value, dict) and "filename" in value:
                place = {key: value[key] for key in _PLACE if key in value}
                response = await session.get("/view", params=place, raise_for_status=True)
                path = free_path(folder, value["filename"])
                with path.open("wb") as target:
                    async for chunk in response.content.iter_any():
                        target.write(chunk)
                print(f"saved {path}")


async def main(server: str, workflow: Path, folder: Path, timeout: float | None = None) -> None:
    graph, prompt_id = read_graph(workflow), str(uuid.uuid4())

    async def run_and_fetch() -> None:
        await run(session, graph, prompt_id)
        await fetch(session, prompt_id, folder / prompt_id)

    async with aiohttp.ClientSession(server, timeout=aiohttp.ClientTimeout()) as session:
        try:
            await asyncio.wait_for(run_and_fetch(), timeout)
        except BaseException:
            # Whether it waits or runs, a prompt that nobody will fetch would hold up the next.
            with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
                cancelling = session.post(f"/api/jobs/{prompt_id}/cancel")
                await asyncio.wait_for(cancelling, _CANCEL_SECONDS)
            raise


def seconds(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run an API-format workflow on a ComfyUI server.")
    parser.add_argument("workflow", type=Path)
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    parser.add_argument("--output", type=Path, default=Path("halo_results"))
    parser.add_argument("--timeout", type=seconds, default=3600, help="in seconds; 0 for none")
    arguments = parser.parse_args()
    if not re.fullmatch(r"https?://[^/]+/?", arguments.server):
        parser.error(f"--server is {arguments.server}; give one like http://127.0.0.1:8188")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    limit = arguments.timeout or None
    try:
        asyncio.run(main(arguments.server, arguments.workflow, arguments.output, limit))
    except Failure as failure:
        sys.exit(str(failure))
    except asyncio.TimeoutError:
        sys.exit(f"Gave up after {limit:g} s. To wait longer, raise --timeout.")
    except (OSError, aiohttp.ClientError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
