"""How a transformer decoder is measured: stock, both back ends, under a budget, and offloaded."""

import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import comfy.model_management
import comfy.ops
import comfyui_version
import psutil
import scarce
import timing
import torch
from halo_support import latent_for, worst_frame_psnr

from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.loan import Loan
from comfy_halo.patches.vae import decode_stream


class Case(NamedTuple):
    name: str
    #: Latents' frames, rows and columns: what is timed, and what is compared with fp32.
    size: tuple[int, int, int]
    small: tuple[int, int, int]
    #: The frames of an untimed call, which has every shape that the timed one has.
    warm_frames: int
    budget_gib: float
    #: Takes a dtype. The fp32 model has the weights that an int8 one was made from.
    build: Callable[..., Any]
    options: dict[str, Any] = {}  # noqa: RUF012
    #: Sizes of latents that are streamed, each with a budget in GiB.
    streamed: tuple[tuple[tuple[int, int, int], float], ...] = ()


OFFLOADED_FREE_GIB = 3


def measure(case: Case) -> dict[str, Any]:
    _free_models()
    small, exact = _in_fp32(case.build, case.small)
    _free_models()
    stock = case.build(device="cuda", **case.options)
    latent = latent_for(stock, *case.size)

    def psnr(vae: Any) -> dict[str, float]:
        return {"psnr_db": round(worst_frame_psnr(vae.decode(small), exact), 1)}

    row: dict[str, Any] = {"case": case.name, "comfyui": comfyui_version.__version__}
    stock.decode(latent[:, :, : case.warm_frames])
    row["stock"] = _timed(lambda: stock.decode(latent)) | psnr(stock)

    backends = ["wgmma"] * (torch.cuda.get_device_capability() == (9, 0)) + ["mma"]
    for name in backends:
        with timing.backend(name):
            row[name] = _on_halo(patch_vae(stock), latent, case) | psnr(patch_vae(stock))
        row[name]["speedup"] = round(row["stock"]["seconds"] / row[name]["seconds"], 2)

    row["streamed"] = [_streamed(stock, *each) for each in case.streamed]
    budgeted = _on_halo(patch_vae(stock, vram_budget_gb=case.budget_gib), latent, case)
    limited = {"budgeted": budgeted | {"budget_gib": case.budget_gib}}
    if not stock.disable_offload:
        limited["offloaded"] = offloaded(stock, latent, case)
    for name, figures in limited.items():
        slowdown = figures["seconds"] / row[backends[0]]["seconds"]
        row[name] = figures | {"slowdown": round(slowdown, 2)}
    return row


def _streamed(stock: Any, size: tuple[int, int, int], budget_gib: float) -> dict[str, Any]:
    vae, latent = patch_vae(stock, vram_budget_gb=budget_gib), latent_for(stock, *size)
    figures = _timed(lambda: decode_stream(vae, latent, len)) | _recorded()
    shape = "{width}x{height}x{frames}".format_map(records.latest() or {})
    return figures | {"size": shape, "budget_gib": budget_gib}


def offloaded(stock: Any, latent: torch.Tensor, case: Case) -> dict[str, Any]:
    """With the rest of the VRAM really taken, so that ComfyUI leaves most weights in RAM."""
    vae, borrow, crossed = patch_vae(stock), Loan.__init__, []

    def counting(loan: Loan, layer: Any, **cast: Any) -> None:
        parameters = (getattr(each, "_qdata", each) for each in layer.parameters())
        crossed.extend(each.nbytes for each in parameters if each.is_cpu)
        borrow(loan, layer, **cast)

    with scarce.small_machine(OFFLOADED_FREE_GIB, psutil.virtual_memory().available / timing.GIB):
        vae.decode(latent[:, :, : case.warm_frames])
        with mock.patch.object(Loan, "__init__", counting):
            figures = _timed(lambda: vae.decode(latent)) | _recorded()
    return figures | {
        "free_gib": OFFLOADED_FREE_GIB,
        "weights_gib": round(stock.model_size() / timing.GIB, 2),
        "resident_weights_gib": round(stock.patcher.loaded_size() / timing.GIB, 2),
        "weights_crossed_gib": round(sum(crossed) / timing.GIB, 2),
    }


@functools.lru_cache(maxsize=1)
def _in_fp32(build: Callable[..., Any], size: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    vae = build(device="cuda", dtype=torch.float32)
    latent = latent_for(vae, *size)
    return latent, vae.decode(latent)


def _free_models() -> None:
    gc.collect()
    comfy.model_management.cleanup_models()
    torch.cuda.empty_cache()


def _timed(work: Callable[[], object]) -> dict[str, Any]:
    """One whole call, from a latent in RAM to frames in RAM, with nothing cached by torch."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    seconds, _ = timing.timed(work)
    peak = torch.cuda.max_memory_allocated() - allocated
    return {"seconds": round(seconds, 3), "peak_gib": round(peak / timing.GIB, 3)}


def _on_halo(vae: Any, latent: torch.Tensor, case: Case) -> dict[str, Any]:
    vae.decode(latent[:, :, : case.warm_frames])
    return _timed(lambda: vae.decode(latent)) | _recorded()


def _recorded() -> dict[str, Any]:
    record = records.latest() or {}
    if record["ran_stock"]:
        raise RuntimeError(f"Halo did not run: {record['fallbacks']}")
    declared = {"declared_gib": round(record["peak_bytes"] / timing.GIB, 3)}
    return declared | {key: record[key] for key in ("backend", "route", "plan", "fallbacks")}
