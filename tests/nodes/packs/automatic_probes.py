"""A pack that the tests of automatic mode install: what other packs do, and a look at the graph."""

import functools
import gc
import sys
import weakref
import zlib
from typing import ClassVar

import execution
import torch
from aiohttp import web
from comfy_api.latest import InputImpl
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import GraphBuilder
from server import PromptServer

import nodes

server = PromptServer.instance


@server.routes.post("/probe/patched")
async def patched(request):
    """ComfyUI's verdict on a prompt that is not run, and the inputs that would be patched."""
    prompt = server.trigger_on_prompt(await request.json())["prompt"]
    verdict = await execution.validate_prompt("", prompt, None)
    (links,) = (sys.modules[name] for name in [*sys.modules] if name.endswith("automatic.links"))
    graph, classes = DynamicPrompt(prompt), nodes.NODE_CLASS_MAPPINGS
    inputs = {key: links.patched_inputs(graph, key, classes) for key in prompt}
    errors = verdict[3] or verdict[1]
    return web.json_response({"prompt": prompt, "errors": errors, "inputs": inputs})


@server.routes.post("/probe/wrap_save")
async def wrap_save(request, stock=InputImpl.VideoFromComponents.save_to):
    """Wraps the method that writes a video, as another pack might, or puts it back."""
    wrapper = functools.wraps(stock)(lambda *given, **named: stock(*given, **named))
    InputImpl.VideoFromComponents.save_to = wrapper if await request.json() else stock
    return web.Response()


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
    """Reads its VAE's loader one link up, in each of the ways that nodes are given the prompt."""

    RETURN_TYPES, OUTPUT_NODE, FUNCTION = (), True, "run"

    @classmethod
    def INPUT_TYPES(cls):
        hidden = {"prompt": "PROMPT", "graph": "DYNPROMPT", "me": "UNIQUE_ID"}
        return {"required": {"vae": ("VAE,WANVAE",)}, "hidden": hidden}

    def run(self, vae, prompt, graph, me):
        ways = prompt.get, graph.get_node
        files = [get(get(me)["inputs"]["vae"][0])["inputs"].get("vae_name") for get in ways]
        found = {"file": files, "ids": [*prompt], "prompt": [type(prompt).__name__]}
        return {"ui": found | {"class": [type(vae).__name__]}}


class ProbeUseVAE:
    """Passes its VAE on, beside an output that makes it a user of the VAE."""

    RETURN_TYPES, FUNCTION = ("VAE", "INT"), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE",)}}

    def run(self, vae):
        return vae, 0


class ProbeCopies:
    """Says how many earlier prompts' patched VAEs and models are alive, with no garbage collected.

    A model counts with its weights, which the patched copy shares with its source.
    """

    RETURN_TYPES, OUTPUT_NODE, FUNCTION = (), True, "run"
    GIVEN: ClassVar = {"vaes": [], "models": [], "weights": []}
    COLLECT = gc.collect

    @classmethod
    def INPUT_TYPES(cls):
        used = {"vae": ("VAE",), "model": ("MODEL",), "after": ("*",), "collects": ("BOOLEAN",)}
        return {"required": used}

    def run(self, vae, model, after, collects):
        weight = next(model.model.diffusion_model.blocks.parameters())
        alive = {}
        for (kind, given), now in zip(self.GIVEN.items(), (vae, model, weight), strict=True):
            alive[kind] = [sum(each() is not None and each() is not now for each in given)]
            given.append(weakref.ref(now))
        # ComfyUI also collects by name: between prompts, and when it finds a model leaked.
        (gc.enable if collects else gc.disable)()
        gc.collect = ProbeCopies.COLLECT if collects else lambda *_: 0
        return {"ui": alive}


class ProbeSound:
    """Three seconds of two tones."""

    RETURN_TYPES, FUNCTION = ("AUDIO",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        waveform = (torch.arange(48000) * torch.tensor([[0.1], [0.2]])).sin()[None] / 2
        return ({"waveform": waveform, "sample_rate": 16000},)


class ProbeEachLatent:
    """Makes a list of a batch."""

    RETURN_TYPES, OUTPUT_IS_LIST, FUNCTION = ("LATENT",), (True,), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def run(self, samples):
        return ([{"samples": each} for each in samples["samples"].split(1)],)


class ProbeExpand:
    """Decodes in nodes that it adds while the prompt runs, as loops do."""

    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        lazy = {"unneeded": ("VAE", {"lazy": True})}
        return {"required": {"vae": ("VAE", {"rawLink": True}), "samples": ("LATENT",)} | lazy}

    def check_lazy_status(self, **inputs):
        return []

    def run(self, vae, samples, unneeded):
        graph = GraphBuilder()
        decode = graph.node("VAEDecode", vae=vae, samples=samples)
        return {"result": (decode.out(0),), "expand": graph.finalize()}


class ProbeOddVAEs:
    """A list of what other packs send down a VAE link."""

    RETURN_TYPES, OUTPUT_IS_LIST, FUNCTION = ("VAE",), (True,), "run"
    MADE: ClassVar = [None, "a path", {"model": 1}, torch.nn.Linear(1, 1)]

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"count": ("INT",)}}

    def run(self, count):
        return (self.MADE[:count],)


NODE_CLASS_MAPPINGS = {name: kind for name, kind in globals().items() if name.startswith("Probe")}
