"""Queue an API-format workflow, show its progress, and fetch what it made.

    python api_examples/client.py api_examples/compare.json

It needs aiohttp, which ComfyUI installs.
"""

import argparse
import asyncio
import json
import sys
import uuid
from pathlib import Path
from typing import Any

import aiohttp


async def run(session: aiohttp.ClientSession, graph: dict[str, Any]) -> str:
    """Run a graph to its end and return its prompt id."""
    client_id = uuid.uuid4().hex
    async with session.ws_connect("/ws", params={"clientId": client_id}) as websocket:
        response = await session.post("/prompt", json={"prompt": graph, "client_id": client_id})
        reply = await response.json()
        if not response.ok or reply["node_errors"]:
            sys.exit(f"ComfyUI refused the workflow:\n{json.dumps(reply, indent=2)}")
        async for message in websocket:
            if message.type != aiohttp.WSMsgType.TEXT:
                continue  # a preview image
            kind, data = message.json()["type"], message.json()["data"]
            if data.get("prompt_id") != reply["prompt_id"]:
                continue
            if kind == "progress":
                print(f"node {data['node']}: {data['value']}/{data['max']}", flush=True)
            elif kind == "execution_error":
                sys.exit(f"{data['node_type']} failed: {data['exception_message']}")
            elif kind == "execution_interrupted":
                sys.exit("The workflow was cancelled.")
            elif kind == "executing" and data["node"] is None:
                return reply["prompt_id"]
    sys.exit("ComfyUI closed the connection.")


async def main(server: str, workflow: Path, folder: Path) -> None:
    async with aiohttp.ClientSession(server) as session:
        prompt_id = await run(session, json.loads(workflow.read_text(encoding="utf-8")))

        records = await (await session.get("/halo/records", params={"prompt_id": prompt_id})).json()
        for record in records.get(prompt_id, []):
            print(json.dumps(record))

        history = await (await session.get(f"/history/{prompt_id}")).json()
        for output in history[prompt_id]["outputs"].values():
            for text in output.get("text", []):
                print(text)
            for file in output.get("images", []):  # ComfyUI lists videos here too
                path = folder / prompt_id / Path(file["filename"]).name
                path.parent.mkdir(parents=True, exist_ok=True)
                response = await session.get("/view", params=file, raise_for_status=True)
                with path.open("wb") as target:
                    async for chunk in response.content.iter_any():
                        target.write(chunk)
                print(f"saved {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run an API-format workflow on a ComfyUI server.")
    parser.add_argument("workflow", type=Path)
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    parser.add_argument("--output", type=Path, default=Path("halo_results"))
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.server, arguments.workflow, arguments.output))
    except (OSError, aiohttp.ClientError, json.JSONDecodeError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
