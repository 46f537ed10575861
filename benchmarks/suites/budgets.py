"""Calls under `vram_budget_gb`, with the allocator really capped, beside the same call without."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import psutil
import timing
import torch
from calls import Case, vae_of

from comfy_halo.engine.execute.pinned import PinnedMemory
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae.wrapper import decode_stream

#: Each with its budget in GiB, and what its decode is timed against.
CASES = (
    (Case("wan21", 1280, 720, 81), 1.5, "unbudgeted"),
    (Case("wan21", 1920, 1080, 81), 2, "unbudgeted"),
    (Case("wan21", 3840, 2160, 33), 6, "unbudgeted"),
    (Case("seedvr2", 1920, 1080, 33), 6, "stock"),
    (Case("seedvr2", 1920, 1080, 33), 4, None),
    (Case("seedvr2", 3840, 2160, 9), 14, None),
)


@contextlib.contextmanager
def capped(vae: Any, budget: float) -> Iterator[int]:
    """Leaves the allocator holding only the VAE's weights, and yields how much that is."""
    comfy.model_management.unload_all_models()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    comfy.model_management.load_models_gpu([vae.patcher], force_full_load=True)
    total, held = torch.cuda.get_device_properties(0).total_memory, torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction((held + budget * timing.GIB) / total)
    try:
        yield held
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def pcie_gb_per_second() -> float:
    near = torch.empty(timing.GIB, dtype=torch.uint8, device="cuda")
    host = PinnedMemory(timing.GIB, near.device)
    seconds = timing.kernel_seconds(functools.partial(near.copy_, host.whole(), True), 3)
    host.close()
    return round(timing.GIB / seconds / 1e9, 1)


def measure(case: Case, budget: float, baseline: str | None, operation: str) -> dict[str, Any]:
    stock = vae_of(case.family)
    patch_vae(stock).decode(Case(case.family, 64, 64, 5).input("decode"))  # compiles the kernels
    # Time does not depend on the pixels, and a large clip takes long to draw.
    x = case._replace(frames=1).input(operation) if operation == "encode" else case.input(operation)
    x = x.repeat(case.frames, 1, 1, 1) if operation == "encode" else x
    work = functools.partial(getattr(patch_vae(stock, vram_budget_gb=budget), operation), x)
    with capped(stock, budget) as held:
        figures, result = timing.whole_call(work, 1)
        reserved = torch.cuda.max_memory_reserved() - held
    figures["peak_reserved_gib"] = round(reserved / timing.GIB, 3)
    record = records.latest() or {}
    row = {"case": str(case), "operation": operation, "budget_gib": budget} | figures
    row["declared_gib"] = round(record["peak_bytes"] / timing.GIB, 3)
    row["plan"], row["fallbacks"] = record["plan"], record["fallbacks"]
    row["finite"] = not result.sum().isnan().item()
    del result
    if baseline and operation == "decode":
        other = stock if baseline == "stock" else patch_vae(stock)
        seconds = timing.whole_call(lambda: other.decode(x), 1)[0]["seconds"]
        row |= {"baseline": baseline, "baseline_seconds": seconds}
        row["time_over_baseline"] = round(row["seconds"] / seconds, 2)
    return row


def by_length(frames: int) -> dict[str, Any]:
    """A decode that is streamed and thrown away, as Halo Decode to Video would take it."""
    case = Case("wan21", 832, 480, frames)
    vae, latent = patch_vae(vae_of(case.family)), case.input("decode")
    process, resident = psutil.Process(), []

    def work() -> Any:
        decode_stream(vae, latent, lambda _: resident.append(process.memory_info().rss))

    row = {"case": str(case)} | timing.whole_call(work, 1)[0]
    row["ram_range_gib"] = round((max(resident) - min(resident)) / timing.GIB, 3)
    return row


def run() -> Iterator[dict[str, Any]]:
    bus = {"pcie_gb_per_second": pcie_gb_per_second()}
    for operation in ("decode", "encode"):
        yield from (measure(*case, operation) | bus for case in CASES)
    yield from map(by_length, (81, 801))
