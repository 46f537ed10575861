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
    (Case("mochi", 1920, 1080, 19), 7, 10),
    (Case("seedvr2", 3840, 2160, 9), 22, 24),
)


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
    untiled = stock.decode(latent).flatten(0, 1)

    def decode_tiled(vae: Any) -> torch.Tensor:
        return nodes.VAEDecodeTiled().decode(vae, {"samples": latent}, tile_size=512)[0]

    row: dict[str, Any] = {"case": str(case), "vram_gib": vram_gib, "ram_gib": ram_gib}
    with timing.backend("mma"):
        patched = patch_vae(stock)
        patched.decode(latent[..., :8, :8])  # compiles the kernels
        for name, vae in (("halo", patched), ("stock", stock)):
            with small_machine(vram_gib, ram_gib):
                try:
                    figures, result = timing.whole_call(functools.partial(decode_tiled, vae), 1)
                except torch.OutOfMemoryError:
                    row[name] = None
                    continue
            row[name] = figures | {"psnr_db": psnr("decode", result, untiled)}
            del result
    record = records.latest() or {}
    row |= {name: record[name] for name in ("backend", "tiles", "plan", "fallbacks")}
    if row["stock"]:
        row["speedup"] = round(row["stock"]["seconds"] / row["halo"]["seconds"], 2)
    return row


def run() -> Iterator[dict[str, Any]]:
    yield from (measure(*case) for case in CASES)
