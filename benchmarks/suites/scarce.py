"""Decodes on a machine too small for their exact plan: Halo's tiles beside stock's, on `mma`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import comfy.model_management
import psutil
import timing
import torch
from calls import Case, psnr
from halo_support import latent_for, seeded_vae

from comfy_halo.patches import patch_vae, records

#: Each with the GiB of VRAM that are free before the VAE is loaded, and of RAM that are available.
CASES = (
    (Case("seedvr2", 1920, 1080, 17), 7, 10),
    (Case("hunyuan", 1920, 1080, 17), 7, 10),
    (Case("cogvideox", 1920, 1080, 17), 7, 10),
    (Case("mochi", 1920, 1080, 13), 7, 10),
    (Case("seedvr2", 3840, 2160, 9), 22, 24),
)
# Stock cannot decode taller frames whole, so they have no reference.
_TALLEST_UNTILED = 1080


@contextlib.contextmanager
def small_machine(vram_gib: float, ram_gib: float) -> Iterator[None]:
    """The rest of the VRAM is really taken. The rest of the RAM is only hidden from psutil."""
    comfy.model_management.unload_all_models()
    torch.cuda.empty_cache()
    taken = torch.cuda.mem_get_info()[0] - int(vram_gib * timing.GIB)
    ballast = torch.empty(taken, dtype=torch.uint8, device="cuda")
    memory = psutil.virtual_memory()._replace(available=int(ram_gib * timing.GIB))
    swap = psutil.swap_memory()._replace(free=0)
    with mock.patch.multiple(psutil, virtual_memory=lambda: memory, swap_memory=lambda: swap):
        yield
    del ballast
    torch.cuda.empty_cache()


def measure(case: Case, vram_gib: float, ram_gib: float) -> dict[str, Any]:
    import nodes

    stock = seeded_vae(case.family, drawn_on="cuda")
    frames = 1 + (case.frames - 1) // stock.temporal_compression_decode()
    latent = latent_for(stock, frames, case.height // 8, case.width // 8)

    def decode_tiled(vae: Any, samples: torch.Tensor = latent) -> torch.Tensor:
        return nodes.VAEDecodeTiled().decode(vae, {"samples": samples}, tile_size=512)[0]

    row: dict[str, Any] = {"case": str(case), "vram_gib": vram_gib, "ram_gib": ram_gib}
    with timing.backend("mma"):
        patched = patch_vae(stock)
        patched.decode(latent[..., :8, :8])  # compiles the kernels
        with small_machine(vram_gib, ram_gib):
            row["halo"], ours = timing.whole_call(functools.partial(decode_tiled, patched), 1)
    record = records.latest() or {}
    row |= {name: record[name] for name in ("backend", "tiles", "plan", "fallbacks")}
    if case.height > _TALLEST_UNTILED:
        return row

    # Stock has the whole card, since its default tiles may not fit the small one at all.
    decode_tiled(stock, latent[..., :64, :64])
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    seconds, theirs = timing.timed(functools.partial(decode_tiled, stock))
    peak = (torch.cuda.max_memory_allocated() - held) / timing.GIB
    # Past the wrapper, which would fall back on tiles in silence.
    untiled = stock.first_stage_model.decode(latent.to(stock.device, stock.vae_dtype)).float().cpu()
    untiled = stock.process_output(untiled).movedim(1, -1).flatten(0, 1)
    row["stock"] = {"seconds": round(seconds, 4), "peak_gib": round(peak, 3)}
    for name, result in (("halo", ours), ("stock", theirs)):
        row[name]["psnr_db"] = psnr("decode", result, untiled)
    return row | {"speedup": round(seconds / row["halo"]["seconds"], 2)}


def run() -> Iterator[dict[str, Any]]:
    yield from (measure(*case) for case in CASES)
