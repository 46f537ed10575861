"""A pack that the tests of automatic mode install: what other packs do, and a look at the graph."""

import zlib
from typing import ClassVar

import execution
import torch
from aiohttp import web
from server import PromptServer

import nodes

server = PromptServer.instance


@server.routes.post("/probe/rewritten")
async def rewritten(request):
    """The graph that would be run, and ComfyUI's verdict on it and on the one that was sent."""
    given, graph = (await request.json())["prompt"], server.trigger_on_prompt(await request.json())
    verdicts = [await execution.validate_prompt("", g, None) for g in (given, graph["prompt"])]
    errors = [{key: each["errors"] for key, each in verdict[3].items()} for verdict in verdicts]
    valid = [verdict[0] and not verdict[3] for verdict in verdicts]
    return web.json_response({"graph": dict(graph["prompt"]), "errors": errors, "valid": valid})


class SeededClip:
    """In place of a text encoder, of which none is small."""

    def __init__(self, is_masked):
        self.is_masked = is_masked

    def tokenize(self, text):
        return text

    def encode_from_tokens_scheduled(self, text):
        generator = torch.Generator().manual_seed(zlib.crc32(text.encode()))
        mask = {"attention_mask": torch.ones(1, 8, dtype=torch.long)} if self.is_masked else {}
        return [[torch.randn(1, 8, 4096, generator=generator), mask]]


nodes.CLIPLoader.load_clip = lambda self, type, **names: (SeededClip(type == "ltxv"),)


class ProbeLoaderOf:
    """Follows the links from its VAE to the loader, as nodes that save metadata do."""

    RETURN_TYPES, OUTPUT_NODE, FUNCTION = (), True, "run"

    @classmethod
    def INPUT_TYPES(cls):
        hidden = {"prompt": "PROMPT", "me": "UNIQUE_ID"}
        return {"required": {"vae": ("VAE,WANVAE",)}, "hidden": hidden}

    def run(self, vae, prompt, me):
        inputs = prompt[me]["inputs"]
        while "vae" in inputs:
            inputs = prompt[inputs["vae"][0]]["inputs"]
        return {"ui": {"file": [inputs.get("vae_name")], "class": [type(vae).__name__]}}


class ProbeOddVAEs:
    """A list of what other packs send down a VAE link."""

    RETURN_TYPES, OUTPUT_IS_LIST, FUNCTION = ("VAE",), (True,), "run"
    MADE: ClassVar = [None, "a path", {"model": 1}, torch.nn.Linear(1, 1)]

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"count": ("INT",)}}

    def run(self, count):
        return (self.MADE[:count],)


NODE_CLASS_MAPPINGS = {"ProbeLoaderOf": ProbeLoaderOf, "ProbeOddVAEs": ProbeOddVAEs}
