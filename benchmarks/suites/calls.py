"""Whole `vae.decode` and `vae.encode` calls, CPU tensor to CPU tensor: stock and each back end."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import comfy.model_management
import timing
import torch
from halo_support import result_psnr, seeded_latent, seeded_vae, synthetic_clip

from comfy_halo.patches import patch_vae, records


class Case(NamedTuple):
    family: str
    width: int
    height: int
    frames: int

    def __str__(self) -> str:
        return f"{self.family} {self.width}x{self.height}x{self.frames}"

    def input(self, operation: str) -> torch.Tensor:
        if operation == "encode":
            return synthetic_clip(self.frames, self.height, self.width)
        return seeded_latent(1 + self.frames // 4, self.height // 8, self.width // 8)


LARGE = (Case("wan21", 1280, 720, 81), Case("seedvr2", 1280, 720, 33))
#: Loads a runner's kernels and libraries, so that a first call is one at a new size.
_SMALL = Case("", 288, 160, 9)


@functools.lru_cache(maxsize=2)
def vae_of(family: str, dtype: torch.dtype | None = None) -> Any:
    return seeded_vae(family, dtype=dtype)


def psnr(operation: str, result: torch.Tensor, exact: torch.Tensor) -> float:
    return round(result_psnr(operation, result, exact), 1)


def run(cases: tuple[Case, ...] = LARGE) -> Iterator[dict[str, Any]]:
    ours = ["wgmma"] * (torch.cuda.get_device_capability() == (9, 0)) + ["mma"]
    for case in cases:
        backends = ours + ["cudnn"] * (case in LARGE)
        for operation in ("decode", "encode"):
            yield from _compare(case, operation, backends)


def _at_new_sizes(call: Any, case: Case, operation: str) -> float:
    """The median of first calls at three nearby sizes, for which nothing is planned yet."""
    inputs = [case._replace(width=case.width + more).input(operation) for more in (-16, 16, 32)]
    return round(statistics.median(timing.timed(lambda x=x: call(x))[0] for x in inputs), 4)


def _compare(case: Case, operation: str, backends: list[str]) -> Iterator[dict[str, Any]]:
    x, stock, large = case.input(operation), vae_of(case.family), case in LARGE
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = getattr(vae_of(case.family, torch.float32), operation)(x)
    comfy.model_management.unload_all_models()

    for name in ("stock", *backends):
        call = getattr(stock if name == "stock" else patch_vae(stock), operation)
        work = functools.partial(call, x)
        with timing.backend(backends[0] if name == "stock" else name):
            call(_SMALL.input(operation))
            row, result = timing.whole_call(work, 3 if large else 7)
            row = {"case": str(case), "operation": operation, "runner": name} | row
            row["psnr_db"] = psnr(operation, result, exact)
            del result  # so that every runner's first call finds the same RAM free
            if name == "stock":
                stock_seconds = row["seconds"]
            else:
                record = records.latest() or {}
                if record["backend"] != name:
                    raise RuntimeError(f"{name} did not run: {record['fallbacks']}")
                row["speedup"] = round(stock_seconds / row["seconds"], 2)
                row["declared_gib"] = round(record["peak_bytes"] / timing.GIB, 3)
                row["route"], row["plan"] = record["route"], record["plan"]
            if not large:
                row["new_size_seconds"] = _at_new_sizes(call, case, operation)
            elif name not in ("stock", "cudnn"):
                row["gpu_milliseconds"] = timing.where_time_goes(work)
        yield row
