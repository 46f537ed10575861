"""MiniMax H3's and LTX 2.5's decoders: stock, both back ends, under a budget, and offloaded.

H3's int8 file and LTX 2.5 need ComfyUI 0.33, and are left out where COMFYUI_PATH is older.
"""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import comfy.model_management
import comfy.ops
import comfyui_version
import timing
import torch
from halo_support import latent_for, transformers, worst_frame_psnr

from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import decode_stream


class Case(NamedTuple):
    name: str
    #: Latents' frames, rows and columns: what is timed, and what is compared with fp32.
    size: tuple[int, int, int]
    small: tuple[int, int, int]
    budget_gib: float
    #: Takes a dtype. The fp32 model has the weights that an int8 one was made from.
    build: Callable[..., Any]
    options: dict[str, Any] = {}  # noqa: RUF012


_H3 = (37, 48, 84), (7, 16, 20), 1.5, transformers.seeded_h3
CASES = (
    Case("MiniMax H3 fp16, 1344x768x124", *_H3),
    Case("MiniMax H3 int8, 1344x768x124", *_H3, {"int8": True}),
    Case("LTX 2.5, 1280x704x121", (16, 22, 40), (4, 5, 7), 4, transformers.seeded_ltx25),
)
OFFLOADED_FREE_GIB = 3
#: 1920x1088x241, and its budget in GiB.
LONG_LTX25 = (31, 34, 60), 6


def run() -> Iterator[dict[str, Any]]:
    h3, int8, ltx25 = CASES
    covered = [h3] + [int8] * transformers.has_int8_h3() + [ltx25] * transformers.has_ltx25()
    for case in covered:
        yield measure(case)
        comfy.model_management.cleanup_models_gc()
        gc.collect()
        torch.cuda.empty_cache()


def measure(case: Case) -> dict[str, Any]:
    stock = case.build(device="cuda", **case.options)
    latent, small = latent_for(stock, *case.size), latent_for(stock, *case.small)
    exact = case.build(device="cuda", dtype=torch.float32).decode(small)
    row: dict[str, Any] = {"case": case.name, "comfyui": comfyui_version.__version__}
    psnr = round(worst_frame_psnr(stock.decode(small), exact), 1)
    row["stock"] = _timed(functools.partial(stock.decode, latent)) | {"psnr_db": psnr}

    backends = ["wgmma"] * (torch.cuda.get_device_capability() == (9, 0)) + ["mma"]
    for name in backends:
        with timing.backend(name):
            psnr = round(worst_frame_psnr(patch_vae(stock).decode(small), exact), 1)
            row[name] = _on_halo(patch_vae(stock), latent) | {"psnr_db": psnr}
        row[name]["speedup"] = round(row["stock"]["seconds"] / row[name]["seconds"], 2)

    limited = {"budgeted": _on_halo(patch_vae(stock, vram_budget_gb=case.budget_gib), latent)}
    limited["budgeted"]["budget_gib"] = case.budget_gib
    if stock.disable_offload:
        size, budget = LONG_LTX25
        long = _on_halo(patch_vae(stock, vram_budget_gb=budget), latent_for(stock, *size), True)
        row["1920x1088x241, streamed"] = long | {"budget_gib": budget}
    else:
        limited["offloaded"] = offloaded(stock, latent)
    for name, figures in limited.items():
        row[name] = figures | {
            "slowdown": round(figures["seconds"] / row[backends[0]]["seconds"], 2)
        }
    return row


def _timed(work: Callable[[], object]) -> dict[str, Any]:
    """One call, after a smaller one has loaded the weights and compiled the kernels."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    seconds, _ = timing.timed(work)
    peak = torch.cuda.max_memory_allocated() - allocated
    return {"seconds": round(seconds, 3), "peak_gib": round(peak / timing.GIB, 3)}


def _on_halo(vae: Any, latent: torch.Tensor, streamed: bool = False) -> dict[str, Any]:
    figures = _timed(lambda: decode_stream(vae, latent, len) if streamed else vae.decode(latent))
    record = records.latest() or {}
    if record["ran_stock"]:
        raise RuntimeError(f"Halo did not run: {record['fallbacks']}")
    figures["declared_gib"] = round(record["peak_bytes"] / timing.GIB, 3)
    return figures | {key: record[key] for key in ("backend", "route", "plan", "fallbacks")}


def offloaded(stock: Any, latent: torch.Tensor) -> dict[str, Any]:
    """With the rest of the VRAM really taken, so that ComfyUI leaves most weights in RAM."""
    comfy.model_management.unload_all_models()
    torch.cuda.empty_cache()
    taken = torch.cuda.mem_get_info()[0] - int(OFFLOADED_FREE_GIB * timing.GIB)
    ballast = torch.empty(taken, dtype=torch.uint8, device="cuda")
    vae, cast, crossed = patch_vae(stock), comfy.ops.cast_bias_weight, []
    needed = vae.memory_used_decode(latent.shape, stock.vae_dtype)
    comfy.model_management.load_models_gpu([stock.patcher], memory_required=needed)

    def counting(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if layer.weight.device.type == "cpu":
            crossed.append(getattr(layer.weight, "_qdata", layer.weight).nbytes)
        return cast(layer, *arguments, **keywords)

    with mock.patch.object(comfy.ops, "cast_bias_weight", counting):
        figures = _on_halo(vae, latent)
    resident = stock.patcher.loaded_size()
    del ballast
    return figures | {
        "free_gib": OFFLOADED_FREE_GIB,
        "resident_weights_gib": round(resident / timing.GIB, 2),
        "weights_crossed_gib": round(sum(crossed) / timing.GIB, 2),
    }
