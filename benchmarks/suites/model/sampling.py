"""A sampling step as users run it: at full depth, from a file, with dynamic VRAM, beside stock.

Dynamic VRAM and its allocator must start before torch does, so the work is done in a process of its
own. Run this file with --help for other depths, cards and variants.
"""

import argparse
import contextlib
import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

_ROW = "row: "
_VARIANTS = ("stock", "stock_cudnn", "exact", "mma")
_MORE_VARIANTS = ("stock_kitchen", "stock_compiled", "int8", "fast")
_TWO_SIZES = ("--scales", "1", "0.25")
_SMALL_CARD = ("--lora", "--free", "11", "--variants", "stock", "exact")
#: A variant's turn has as many steps as stock makes in this time, and two at least.
_SECONDS = 1.2
_HOLDER = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device=0)
print(flush=True)
sys.stdin.read()
"""

#: A model, and what is set while it runs.
Variant = tuple[Any, Callable[[], contextlib.AbstractContextManager[Any]]]


def rows(*options: str) -> Iterator[dict[str, Any]]:
    command = [sys.executable, __file__, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        assert worker.stdout is not None
        yield from (json.loads(x.removeprefix(_ROW)) for x in worker.stdout if x.startswith(_ROW))
    if worker.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")


def run() -> Iterator[dict[str, Any]]:
    yield from rows("--models", "sdxl", "z_image", "krea2", "qwen_image_edit", *_TWO_SIZES)
    yield from rows("--models", "ltx23", "h3", "wan", "--turns", "1")
    yield from rows("--models", "krea2", "qwen_image_edit", "ltx23", *_SMALL_CARD, "--turns", "1")


def _start_as_comfyui_does(is_dynamic: bool) -> None:
    root = Path(__file__).resolve().parents[3]
    sys.path[:0] = str(root / "tests" / "support"), str(root / "benchmarks" / "suites")
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    import comfy_aimdo.control

    if is_dynamic:
        comfy_aimdo.control.init()
    import halo_support

    halo_support.load_pack()
    halo_support.use_comfyui()
    import comfy.cli_args

    comfy.cli_args.args.cuda_malloc = True
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_patcher

    if is_dynamic:
        if not comfy_aimdo.control.init_devices([(0, 0)]):
            raise RuntimeError("dynamic VRAM did not start")
        comfy_aimdo.control.set_log_warning()
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True


def _cudnn_first() -> contextlib.AbstractContextManager[Any]:
    import comfy.ops
    from torch.nn.attention import SDPBackend

    order = [SDPBackend.CUDNN_ATTENTION, *comfy.ops.SDPA_BACKEND_PRIORITY]
    return mock.patch.object(comfy.ops, "SDPA_BACKEND_PRIORITY", list(dict.fromkeys(order)))


def _variant(name: str, stock: Any, blocks: list[str]) -> Variant:
    import comfy.ldm.modules.attention as attention
    from comfy_api.torch_helpers.torch_compile import set_torch_compile_wrapper
    from timing import backend

    from comfy_halo.patches import patch_model

    model, setting = stock, contextlib.nullcontext
    match name:
        case "stock_cudnn":
            return stock, _cudnn_first
        case "stock_kitchen":
            model = stock.clone()
            model.set_model_optimized_attention(attention.attention_comfy_kitchen_int8)
        case "stock_compiled":
            set_torch_compile_wrapper(model := stock.clone(), "inductor", keys=blocks)
            return model, _cudnn_first
        case "mma":
            with backend("mma"):
                return patch_model(stock), partial(backend, "mma")
        case "exact" | "int8" | "fast":
            attend = "exact" if name == "exact" else "int8"
            model = patch_model(stock, attention=attend, convert_to_int8=name == "fast")
    return model, setting


def _sampled(model: Any, variant: Variant, steps: int) -> tuple[dict[str, Any], Any]:
    """The first step is left out of a step's time, and is part of the whole."""
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_prefetch
    import comfy_aimdo.model_vbar
    import torch

    patcher, setting = variant
    launched, done, peaks = [], [], []

    def note(*step: Any) -> None:
        launched.append(time.perf_counter())
        torch.cuda.synchronize()
        done.append(time.perf_counter())
        peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    start = time.perf_counter()
    with setting():
        result = model.sample(patcher, steps, callback=note)
    # As ComfyUI does after each node.
    comfy.model_management.reset_cast_buffers()
    comfy.model_prefetch.cleanup_prefetch_queues()
    if comfy.memory_management.aimdo_enabled:
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
    figures = {
        "seconds": min(b - a for a, b in itertools.pairwise(done)),
        "launch_seconds": min(b - a for a, b in zip(done, launched[1:], strict=False)),
        "first_step_seconds": done[0] - start,
        "peak_gib": peaks[-1] / 2**30,
    }
    return {name: round(figure, 4) for name, figure in figures.items()}, result


def _row(case: Any, folder: Path, options: argparse.Namespace, scale: float) -> dict[str, Any]:
    import comfy.sd
    import comfy.utils
    import comfyui_version
    from timing import where_time_goes

    from comfy_halo.patches.model.blocks import find_blocks

    model = case.with_blocks(options.blocks)
    model = replace(
        model, **{k: _scaled(getattr(model, k), scale) for k in ("latent", "conditions")}
    )
    with model.recognised():
        stock = comfy.sd.load_diffusion_model(str(folder / "model.safetensors"))
    if options.lora and case.rank:
        lora = comfy.utils.load_torch_file(str(folder / "lora.safetensors"))
        stock = comfy.sd.load_lora_for_models(stock, None, lora, 1.0, 0)[0]
    blocks = [name for name, _ in find_blocks(stock.model.diffusion_model, "diffusion_model")]
    variants = {name: _variant(name, stock, blocks) for name in options.variants}
    figures: dict[str, Any] = {}
    steps, reference = 2, None
    # Variants take turns, since a host's speed drifts.
    for turn in range(options.turns):
        for name, variant in variants.items():
            own, result = _sampled(model, variant, steps if turn else 3)
            reference = result if reference is None else reference
            if not turn:
                own["distance"] = round(float((result - reference).norm() / reference.norm()), 4)
                own["first_sampling_first_step_seconds"] = own["first_step_seconds"]
            best = figures.get(name, own)
            figures[name] = own | best | {k: min(own[k], best[k]) for k in own.keys() & best.keys()}
            if report := variant[0].get_attachment("halo"):
                figures[name]["report"] = report.summary
        steps = min(max(round(_SECONDS / figures[options.variants[0]]["seconds"]), 2), 8)
    for name in options.profile:
        figures[name]["profile"] = where_time_goes(partial(_sampled, model, variants[name], 2), 16)
    for own in figures.values():
        own["speedup"] = round(figures[options.variants[0]]["seconds"] / own["seconds"], 3)
    facts = {"case": case.title, "format": case.form, "blocks": len(blocks), "scale": scale}
    facts |= {"lora_rank": options.lora * case.rank, "free_gib": options.free}
    return facts | {"comfyui": comfyui_version.__version__} | figures


def _scaled(shapes: Any, scale: float) -> Any:
    """Scales the height and width of each picture's or video's latent."""
    if isinstance(shapes, dict):
        return {name: _scaled(each, scale) for name, each in shapes.items()}
    if isinstance(shapes, list):
        return [_scaled(shapes[0], scale), *shapes[1:]]
    if len(shapes) < 3:
        return shapes
    return *shapes[:-2], *(2 * max(round(side * scale / 2), 1) for side in shapes[-2:])


@contextlib.contextmanager
def _small_card(free_gib: float | None) -> Iterator[None]:
    if free_gib is None:
        yield
        return
    command = [sys.executable, "-c", _HOLDER, str(int(free_gib * 2**30))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", help="names in halo_support.full_size")
    parser.add_argument(
        "--variants", nargs="+", default=_VARIANTS, choices=_VARIANTS + _MORE_VARIANTS
    )
    parser.add_argument("--blocks", type=int, help="fewer than the model has")
    parser.add_argument("--scales", type=float, nargs="+", default=[1], help="of height and width")
    parser.add_argument("--lora", action="store_true", help="on every large layer")
    parser.add_argument("--free", type=float, help="GiB of VRAM that another process leaves free")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--profile", nargs="+", default=(), help="variants, for two steps each")
    parser.add_argument("--disable-dynamic-vram", action="store_true")
    options = parser.parse_args()
    _start_as_comfyui_does(not options.disable_dynamic_vram)
    import comfy.model_management
    import torch
    from halo_support import full_size

    cases = [full_size.FULL_SIZES[name] for name in options.models or full_size.FULL_SIZES]
    device = comfy.model_management.get_torch_device().type
    states = [full_size.checkpoint(case, options.blocks, device) for case in cases]
    torch.cuda.empty_cache()

    def written(place: int) -> tempfile.TemporaryDirectory[str]:
        folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        for name, state in zip(("model", "lora"), states[place], strict=True):
            full_size.write(state, Path(folder.name, f"{name}.safetensors"))
        return folder

    with ThreadPoolExecutor(len(cases)) as pool, _small_card(options.free), torch.inference_mode():
        # Three files are written at once, and none while a model is timed.
        for first in range(0, len(cases), 3):
            places = range(len(cases))[first : first + 3]
            for place, folder in zip(places, [*pool.map(written, places)], strict=True):
                with folder:
                    for scale in options.scales:
                        row = _row(cases[place], Path(folder.name), options, scale)
                        print(_ROW + json.dumps(row), flush=True)
                        comfy.model_management.unload_all_models()
                        gc.collect()


if __name__ == "__main__":
    main()
