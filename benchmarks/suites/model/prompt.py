"""A whole image-to-video prompt through a real server: encode, four steps, decode and save."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

STEPS = 4
_STAGES = {
    "encode": ("encode",),
    "sample": ("sample",),
    "decode_and_save": ("decode", "video", "save"),
}
RUNNERS = ("stock", "halo", "int8")


class Case(NamedTuple):
    title: str
    model: str
    form: str
    blocks: int
    width: int
    height: int
    frames: int


CASES = (
    Case("Wan 2.2 14B", "wan22_image", "fp8", 40, 832, 480, 81),
    Case("MiniMax H3", "h3", "convrot", 50, 832, 480, 124),
)


@contextlib.contextmanager
def serving() -> Iterator[Any]:
    from halo_support import ROOT
    from halo_support.server import Server, link

    support = {"HALO_SUPPORT": str(ROOT / "tests" / "support"), "HALO_AUTO": "0"}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, support):
        os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)  # ComfyUI chooses its own
        # Every weight stays in VRAM, so that no run pays for loading.
        server = Server(Path(folder), ["--disable-dynamic-vram", "--highvram", "--cache-lru", "99"])
        nodes = Path(__file__).with_name("prompt_nodes.py")
        link(server.directory / "custom_nodes" / nodes.name, nodes)
        with server:
            yield server


def graph(server: Any, case: Case, runner: str) -> dict[str, Any]:
    from halo_support import synthetic_clip
    from halo_support.server import node

    nodes = {
        "model": node("SeededModel", name=case.model, form=case.form, blocks=case.blocks),
        "vae": node("SeededVAE", name=case.model),
        "image": server.load(synthetic_clip(1, case.height, case.width)),  # never cached
    }
    model, vae, text = ["model", 0], ["vae", 0], ["model", 1]
    if runner != "stock":
        attention = "int8" if runner == "int8" else "exact"
        nodes["patch_model"] = node("HaloPatchModel", model=model, attention=attention)
        nodes["patch_vae"] = node("HaloPatchVAE", vae=vae)
        model, vae = ["patch_model", 0], ["patch_vae", 0]
    size = {"vae": vae, "width": case.width, "height": case.height, "length": case.frames}
    if case.model == "h3":
        given = {"clip": text, "prompt": "", "first_frame": ["image", 0]}
        nodes["encode"], latent = node("MiniMaxH3ImageToVideo", **size, **given), ["encode", 1]
    else:
        nodes["text"] = node("CLIPTextEncode", clip=text, text="")
        given = {"positive": ["text", 0], "negative": ["text", 0], "start_image": ["image", 0]}
        nodes["encode"] = node("WanImageToVideo", **size, **given, batch_size=1)
        latent = ["encode", 2]
    nodes["sample"] = node(
        "KSampler",
        model=model,
        positive=["encode", 0],
        negative=["encode", 0],
        latent_image=latent,
        **{"seed": 0, "steps": STEPS, "cfg": 1, "denoise": 1},
        **{"sampler_name": "euler", "scheduler": "simple"},
    )
    decoded, saved = {"samples": ["sample", 0], "vae": vae}, {"filename_prefix": runner}
    if runner == "stock":
        nodes["decode"] = node("VAEDecode", **decoded)
        nodes["video"] = node("CreateVideo", images=["decode", 0], fps=24)
        nodes["save"] = node("SaveVideo", video=["video", 0], format="auto", codec="auto", **saved)
    else:
        nodes["save"] = node("HaloDecodeToVideo", **decoded, **saved, fps=24)
    return nodes


def warm_up(server: Any, case: Case) -> None:
    """A tiny clip loads the whole model, and one block meets every kernel and plan that it will."""
    for runner in RUNNERS:
        server.run(graph(server, case._replace(width=64, height=64, frames=5), runner))
        server.run(graph(server, case._replace(blocks=1), runner))


def measure(server: Any, case: Case, runner: str) -> dict[str, Any]:
    """Seconds as a client sees them, with loaders and patches cached."""
    done = server.run(graph(server, case, runner))
    ran = {message["node"] for message in done.messages("executing")}
    stages = {
        stage: round(sum(done.seconds(name) for name in names if name in ran), 3)
        for stage, names in _STAGES.items()
    }
    return {
        "case": f"{case.title}, {case.width}x{case.height}x{case.frames}",
        "format": case.form,
        "runner": runner,
        "seconds": round(sum(stages.values()), 3),
        "stages": stages,
        "report": [message["summary"] for message in done.messages("halo.model")][-1:],
        "vae_fallbacks": [why for record in server.records(done) for why in record["fallbacks"]],
    }


def run() -> Iterator[dict[str, Any]]:
    with serving() as server:
        for case in CASES:
            warm_up(server, case)
            for runner in RUNNERS:
                yield measure(server, case, runner)
