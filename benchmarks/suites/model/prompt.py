"""ComfyUI's own templates, from Queue to file, through a real server with its default flags.

Each variant has a new server, which runs a first prompt, a new seed and a new text. Run this file
with --help to choose among them. docs/benchmarks.md gives the method and the stand-ins.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

_HERE = Path(__file__).resolve().parent
_PATH = [str(_HERE), str(_HERE.parents[2] / "tests" / "support")]
sys.path[:0] = (*_PATH, str(_HERE.parent), str(_HERE.parents[1]))

import psutil  # noqa: E402
import timing  # noqa: E402
import torch  # noqa: E402
from halo_support.server import Graph, Run, Server, link  # noqa: E402
from prompt_templates import (  # noqa: E402
    TEMPLATES,
    exported,
    first_prompt,
    with_new_seed,
    with_new_text,
)


class Variant(NamedTuple):
    is_automatic: bool = False
    is_fast: bool = False
    #: What takes the place of ComfyUI's default attention.
    attention: str | None = None


VARIANTS = {
    "stock": Variant(),
    "stock_cudnn": Variant(attention="cudnn"),
    "stock_kitchen": Variant(attention="kitchen"),
    "halo": Variant(is_automatic=True),
    "fast": Variant(is_automatic=True, is_fast=True),
}
PARTS, KEY = TEMPLATES, ("template", "variant")
FACTS = {"allocator": "ComfyUI's default"}
_WARM_UP_BLOCKS = 2
#: A prompt with one step in each sampling, which gives no row.
_REHEARSAL = "rehearsal"
#: The frame of a clip that is looked at. The first is the given picture.
_FRAME = 8
#: A frame with less means that the result was not a number.
_LEAST_CONTRAST = 0.01
#: ComfyUI logs this once it has opened the card.
_ON_THE_CARD = "Total VRAM"


def _server(folder: Path, name: str, variant: str, is_small: bool, blocks: int | None) -> Server:
    setup = {"template": name, "small": is_small, "blocks": blocks, "path": _PATH}
    environment = {
        "HALO_AUTO": str(int(VARIANTS[variant].is_automatic)),
        "HALO_FAST": "1" if VARIANTS[variant].is_fast else "",
        "PROMPT_BENCHMARK": json.dumps(setup),
    }
    flags = []
    if not torch.cuda.is_available():
        environment["HALO_BACKEND"], flags = "torch", ["--supports-fp8-compute"]
    server = Server(folder, flags, environment=environment)
    link(server.directory / "custom_nodes" / "prompt_nodes.py", _HERE / "prompt_nodes.py")
    return server


def _cache_entries() -> int:
    from halo_support import load_pack

    load_pack()
    from comfy_halo.kernels_native import settings

    return sum(1 for _ in settings.kernel_cache().rglob("*.bin"))


def _saved(server: Server, run: Run) -> tuple[dict[str, Any], torch.Tensor]:
    """Describes the saved file, and returns one of its frames."""
    import av

    (file,) = (file for output in run.outputs.values() for file in output.get("images", ()))
    path = server.output / file["subfolder"] / file["filename"]
    with av.open(path) as media:
        stream = media.streams.video[0]
        *_, frame = itertools.islice(media.decode(video=0), _FRAME + 1)
        size = f"{frame.width}x{frame.height}" + f"x{stream.frames}" * (stream.frames > 1)
    pixels = torch.from_numpy(frame.to_ndarray(format="rgb24")) / 255
    if (contrast := round(float(pixels.std((0, 1)).mean()), 3)) < _LEAST_CONTRAST:
        raise RuntimeError("the saved picture is blank")
    return {"size": size, "file_bytes": path.stat().st_size, "contrast": contrast}, pixels


def _measured(server: Server, graph: Graph, frames: dict[str, torch.Tensor]) -> dict[str, Any]:
    """`frames` keeps each prompt's frame from the variant that ran it first."""
    entries = _cache_entries()
    run = server.run(graph)
    server.fetch("/idle")
    report = server.report(run)
    nodes, (saved, frame) = report["times"]["nodes"], _saved(server, run)
    if not report["times"]["stages"]["sample"]:
        raise RuntimeError("ComfyUI had the result in its cache")
    reference = frames.setdefault(json.dumps(graph), frame)
    distance = None if reference is frame else round(float((frame - reference).abs().mean()), 4)
    return {
        "seconds": round(run.whole_seconds, 3),
        "stages": {stage: round(x, 3) for stage, x in report["times"]["stages"].items()},
        "nodes": {
            f"{graph[key]['class_type']} {key}": round(node["seconds"], 3)
            for key, node in nodes.items()
            if node["seconds"] >= 0.05
        },
        # More than none means that a kernel was compiled, tested or timed.
        "new_cache_entries": _cache_entries() - entries,
        # ComfyUI pins no more weights once this is down to a few GiB.
        "available_ram_gib": round(psutil.virtual_memory().available / timing.GIB),
        "models": [model["summary"] for model in report["models"] if model["has_run"]],
        "calls": [
            {key: call[key] for key in ("operation", "family", "ran_stock", "fallbacks")}
            | {"node": graph[call["node"]]["class_type"], "seconds": round(call["seconds"], 3)}
            for call in report["calls"]
        ],
        # The mean difference from that frame, of a range of 1.
        "distance": distance,
    } | saved


def _prompts(
    name: str, graph: Graph, variant: str, options: argparse.Namespace
) -> Iterator[tuple[str, str, Graph]]:
    """What one variant's server runs, in order: each row's variant, its kind and its prompt."""
    template = TEMPLATES[name]
    yield variant, "first", graph
    for _ in range(template.seeds):
        yield variant, "seed", (graph := with_new_seed(graph))
    if variant not in options.no_new_text:
        yield variant, "text", (graph := with_new_text(template, graph))
    for guest in _guests(options) if variant == "stock" else ():
        # cuDNN compiles for each size, which must not count in the only seed that is timed.
        if VARIANTS[guest].attention == "cudnn" and template.seeds == 1:
            yield guest, _REHEARSAL, (graph := with_new_seed(graph))
        for _ in range(template.seeds):
            yield guest, "seed", (graph := with_new_seed(graph))


def _guests(options: argparse.Namespace) -> list[str]:
    """The variants that run on stock's server."""
    is_shared = options.quick_baselines and "stock" in options.variants
    return [each for each in options.variants if is_shared and VARIANTS[each].attention]


def _start(
    name: str, graph: Graph, servers: Sequence[Server], home: Path, options: argparse.Namespace
) -> None:
    """Writes the files while the servers start. Each has then opened the card, and so takes no more
    of its memory until it is given a prompt."""
    for server in servers:
        server.start()
    from halo_support import use_comfyui

    use_comfyui()
    from prompt_files import write_files

    paths = write_files(name, graph, home, options.small, options.blocks)
    for server in servers:
        for place, path in paths.items():
            (server.directory / place).parent.mkdir(exist_ok=True)
            (server.directory / place).hardlink_to(path)
        server.wait_until_logged(_ON_THE_CARD)


def _warm_up_server(name: str, scratch: Path, options: argparse.Namespace) -> Server | None:
    if not (options.warm_up and any(VARIANTS[each].is_automatic for each in options.variants)):
        return None
    few = min(options.blocks or _WARM_UP_BLOCKS, _WARM_UP_BLOCKS)
    return _server(Path(tempfile.mkdtemp(dir=scratch)), name, "halo", options.small, few)


def _warm_up(server: Server, graph: Graph, options: argparse.Namespace) -> None:
    """Fills Halo's cache with what it compiles, tests and times once for each card."""
    with timing.leaving_free(options.free), server:
        for variant in (VARIANTS[each] for each in options.variants):
            if variant.is_automatic:
                server.fetch("/settings/Halo.Fast", variant.is_fast)
                if error := server.run(graph := with_new_seed(graph), check=False).error:
                    print(f"A warm-up failed: {error}", file=sys.stderr)
    shutil.rmtree(server.directory)  # whose links would keep the files in RAM


def template_rows(
    name: str,
    graph: Graph,
    scratch: Path,
    options: argparse.Namespace,
    warm_up: Server | None = None,
    next_warm_up: Server | None = None,
) -> Iterator[dict[str, Any]]:
    """`graph` is the template's prompt, as the editor exports it.

    The timed servers and the next template's warm-up server start during this one's warm-up. All
    are idle before the first timing, and only this template's files are in RAM.
    """
    template, began = TEMPLATES[name], time.perf_counter()
    graph = first_prompt(template, graph, options.small)
    frames: dict[str, torch.Tensor] = {}

    def note(event: str) -> None:
        print(f"{name}, {time.perf_counter() - began:.1f} s: {event}", file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        servers = {
            each: _server(
                Path(tempfile.mkdtemp(dir=home)), name, each, options.small, options.blocks
            )
            for each in options.variants
            if each not in _guests(options)
        }
        warm_up = warm_up or _warm_up_server(name, home, options)
        for server in (own := [*filter(None, [warm_up]), *servers.values()]):
            stack.callback(server.stop)
        if next_warm_up:
            next_warm_up.start()
        _start(name, graph, own, home, options)
        if next_warm_up:
            next_warm_up.wait_until_logged(_ON_THE_CARD)
        note("the files are written")
        if warm_up:
            _warm_up(warm_up, graph, options)
            note("warmed up")
        for server in filter(None, [*servers.values(), next_warm_up]):
            server.wait_until_ready()
        note("the servers have started")

        facts = {"template": name, "case": template.title, "uses": template.uses}
        facts |= {"free_gib": options.free, "small": options.small, "blocks": options.blocks}
        for owner, server in servers.items():
            facts["comfyui"] = server.get("/system_stats")["system"]["comfyui_version"]
            with timing.leaving_free(options.free), server:
                try:
                    for variant, kind, prompt in _prompts(name, graph, owner, options):
                        row = facts | {"variant": variant, "server": owner, "prompt": kind}
                        server.fetch("/attention", [VARIANTS[variant].attention])
                        server.fetch("/rehearsal", kind == _REHEARSAL)
                        figures = _measured(server, prompt, frames)
                        if bool(figures["models"]) != VARIANTS[variant].is_automatic:
                            raise RuntimeError(f"Halo ran these models: {figures['models']}")
                        if kind != _REHEARSAL:
                            yield row | figures
                except (RuntimeError, ValueError, OSError) as error:  # the others may still run
                    yield row | {"error": str(error)}
            note(f"{owner} is done")


def parsed(*arguments: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--templates", nargs="+", default=[*TEMPLATES], choices=TEMPLATES)
    parser.add_argument("--variants", nargs="+", default=[*VARIANTS], choices=VARIANTS)
    parser.add_argument(
        "--no-new-text", nargs="+", default=(), choices=VARIANTS, help="variants that leave it out"
    )
    parser.add_argument(
        "--quick-baselines",
        action="store_true",
        help="stock with another attention times only new seeds, on stock's own server",
    )
    parser.add_argument("--small", action="store_true", help="tiny models and sizes, for a CPU")
    parser.add_argument("--blocks", type=int, help="fewer than the models have")
    parser.add_argument("--free", type=float, default=11, help="GiB of VRAM that are left free")
    parser.add_argument("--no-warm-up", dest="warm_up", action="store_false")
    parser.add_argument(
        "--scratch", default="/dev/shm" if os.path.isdir("/dev/shm") else None, help="for the files"
    )
    parser.add_argument("--out", type=Path, help="a results file, whose other rows are kept")
    parser.add_argument("--commit", help="what to record, in a copy that has no git history")
    return parser.parse_args(arguments)


def rows(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)  # ComfyUI chooses its own
    graphs = {name: exported(name) for name in options.templates}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.scratch)))
        warm_ups = [_warm_up_server(name, scratch, options) for name in graphs]
        for server in filter(None, warm_ups):
            stack.callback(server.stop)
        for place, (name, graph) in enumerate(graphs.items()):
            try:
                yield from template_rows(name, graph, scratch, options, *warm_ups[place:][:2])
            except Exception as error:  # the other templates may still run
                traceback.print_exc()
                yield {"template": name, "error": repr(error)}


def run(*templates: str) -> Iterator[dict[str, Any]]:
    return rows(parsed("--templates", *(templates or TEMPLATES)))


def main() -> None:
    from run import machine_facts, record

    options = parsed(*sys.argv[1:])
    if not (options.small or torch.cuda.is_available()):
        sys.exit("Full-size models need a CUDA GPU. Pass --small to run tiny ones on the CPU.")
    if options.out is None:
        for row in rows(options):
            print(row, flush=True)
        return
    facts = machine_facts(options.commit, FACTS["allocator"])
    if not record(partial(rows, options), facts, options.out, KEY, is_whole=False):
        sys.exit("Some prompts failed.")


if __name__ == "__main__":
    main()
