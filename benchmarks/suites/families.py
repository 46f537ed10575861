"""The other families: stock beside each back end, and the same call under a budget."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import comfy.model_management
import timing
import torch
from budgets import capped
from calls import psnr
from halo_support import latent_for, seeded_vae, synthetic_clip

from comfy_halo.patches import patch_vae, records


class Case(NamedTuple):
    family: str
    operation: str
    width: int
    height: int
    frames: int
    #: The budget, in GiB or as a share of stock's peak.
    budget_gib: float = 0
    budget_share: float = 0

    def __str__(self) -> str:
        return f"{self.family} {self.width}x{self.height}x{self.frames}"

    @property
    def small(self) -> "Case":
        return self._replace(width=288, height=160, frames=min(self.frames, 25))

    def input(self, vae: Any) -> torch.Tensor:
        if self.operation == "encode":
            return synthetic_clip(self.frames, self.height, self.width)
        side = vae.spacial_compression_decode()
        latents = vae.downscale_ratio[0](self.frames) if vae.latent_dim == 3 else 1
        return latent_for(vae, latents, self.height // side, self.width // side)


CASES = (
    Case("wan22", "decode", 1280, 704, 121, budget_gib=4),
    Case("ltx", "decode", 1280, 704, 121, budget_gib=3),
    Case("ltx2", "decode", 1280, 704, 121, budget_gib=3),
    Case("hunyuan15", "decode", 1280, 720, 33, budget_gib=6),
    Case("flux", "decode", 2048, 2048, 1, budget_gib=4),
    Case("hunyuan", "decode", 1280, 720, 33, budget_gib=12),
    Case("cogvideox", "decode", 848, 480, 49, budget_share=0.5),
    Case("mochi", "decode", 848, 480, 49, budget_share=0.5),
    Case("minimax", "encode", 1344, 768, 39, budget_share=1),
)


def run(cases: tuple[Case, ...] = CASES, repeats: int = 3) -> Iterator[dict[str, Any]]:
    return (measure(case, repeats) for case in cases)


def measure(case: Case, repeats: int) -> dict[str, Any]:
    comfy.model_management.cleanup_models_gc()
    stock = seeded_vae(case.family, drawn_on="cuda")
    row = {"case": str(case), "operation": case.operation, "small": _accuracy(case, stock)}
    x = case.input(stock)
    row["stock"] = timing.whole_call(_work(stock, case, x), repeats)[0]
    row["halo"] = _on_halo(_work(patch_vae(stock), case, x), repeats)
    row["speedup"] = round(row["stock"]["seconds"] / row["halo"]["seconds"], 2)
    with timing.backend("mma"):
        _work(patch_vae(stock), case, case.small.input(stock))()
        row["mma"] = _on_halo(_work(patch_vae(stock), case, x), repeats)

    budget = case.budget_gib or round(case.budget_share * row["stock"]["peak_gib"], 2)
    with capped(stock, budget):
        work = _work(patch_vae(stock, vram_budget_gb=budget), case, x)
        row["budgeted"] = {"budget_gib": budget} | _on_halo(work, 1)
    return row


def _work(vae: Any, case: Case, x: torch.Tensor) -> Any:
    return functools.partial(getattr(vae, case.operation), x)


def _on_halo(work: Any, repeats: int) -> dict[str, Any]:
    figures = timing.whole_call(work, repeats)[0]
    record = records.latest() or {}
    if record["ran_stock"]:
        raise RuntimeError(f"Halo did not run: {record['fallbacks']}")
    figures["declared_gib"] = round(record["peak_bytes"] / timing.GIB, 3)
    return figures | {key: record[key] for key in ("backend", "route", "plan", "fallbacks")}


def _accuracy(case: Case, stock: Any) -> dict[str, Any]:
    """The worst frame's PSNR against stock in fp32, at a size where fp32 is quick."""
    x, results = case.small.input(stock), []
    in_fp32 = seeded_vae(case.family, dtype=torch.float32, drawn_on="cuda")
    for vae in (in_fp32, stock, patch_vae(stock)):
        torch.manual_seed(0)  # LTX draws noise
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results.append(_work(vae, case, x)())
    stock_db, halo_db = (psnr(case.operation, result, results[0]) for result in results[1:])
    return {"case": str(case.small), "stock_psnr_db": stock_db, "halo_psnr_db": halo_db}
