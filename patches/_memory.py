"""Settles a call's memory with ComfyUI, and refuses what cannot fit before any work."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import comfy.model_management as management
import psutil
import torch

from ..engine.budget import BudgetTooSmall, cost, fit
from ..engine.plan import Call, Plan
from ._options import GIB

# What a plan may cost in time, for the sake of leaving other models loaded.
_TOLERATED_SLOWDOWN = 1.15
# Free memory drifts between calls; rounding it down lets them share a plan.
_GRAIN = GIB // 8
# ComfyUI makes this much room whatever it is told.
_ALWAYS_FREED = 0.8 * GIB


class Grant(NamedTuple):
    plan: Plan
    #: The budget, or else what was free. Asking the driver again can take milliseconds.
    limit: int


def declared(call: Call, vae: Any, budget: int) -> Plan:
    """The plan that the call takes when ComfyUI makes all the room that it can."""
    if budget:
        return _fit(call, budget, "vram_budget_gb")
    total = _total_bytes(vae.device) - vae.model_size()
    return _fit(call, _usable(total), "this device")


def load_and_plan(call: Call, vae: Any, budget: int) -> Grant:
    """Loads the VAE, evicting other models only where that buys real speed."""
    plan = declared(call, vae, budget)
    to_load = vae.model_size() - vae.patcher.loaded_size()
    room = _usable(free_bytes(vae) - 1.1 * to_load) if plan.bytes > _ALWAYS_FREED else 0
    # Ranking a plan takes a moment, so hopeless ones are not made.
    if not budget and plan.bytes / 8 < room < plan.bytes:
        try:
            lean = fit(call, room)
            plan = lean if cost(lean) <= _TOLERATED_SLOWDOWN * cost(plan) else plan
        except BudgetTooSmall:
            pass
    management.load_models_gpu(
        [vae.patcher], memory_required=plan.bytes, force_full_load=vae.disable_offload
    )
    # Windows pages to RAM instead of failing, so a plan must never count on an error.
    free = free_bytes(vae)
    if plan.bytes > free:
        plan = _fit(call, _usable(free), "the free memory")
    return Grant(plan, budget or free)


def plan_in_free_memory(call: Call, device: torch.device, budget: int) -> Grant:
    """For a caller that has already loaded the VAE itself."""
    free = _usable(management.get_free_memory(device))
    if 0 < budget <= free:
        return Grant(_fit(call, budget, "vram_budget_gb"), budget)
    return Grant(_fit(call, free, "the free memory"), budget or free)


def free_bytes(vae: Any) -> int:
    return int(vae.patcher.get_free_memory(vae.device))


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and "out of memory" in str(error).lower()


def smaller(call: Call, plan: Plan) -> Plan | None:
    """The plan to try after this one ran out of memory, if there is one."""
    try:
        return fit(call, int(0.7 * plan.bytes))
    except BudgetTooSmall as error:
        return fit(call, error.floor) if error.floor < 0.95 * plan.bytes else None


def check_ram(plan: Plan, result_bytes: int, operation: str) -> None:
    waiting = plan.placement.host_bytes
    if result_bytes + waiting < GIB // 4:
        return
    available = psutil.virtual_memory().available
    if waiting <= available and result_bytes + waiting <= available + psutil.swap_memory().free:
        return
    advice = ["Raise vram_budget_gb, so that less has to wait in RAM."] if waiting else []
    if operation == "decode" and result_bytes:
        advice.append("Halo Decode to Video writes frames to a file without holding them all.")
    raise MemoryError(
        f"This {operation} needs {result_bytes / GIB:.1f} GiB of RAM for its result and "
        f"{waiting / GIB:.1f} GiB for what does not fit in VRAM, and {available / GIB:.1f} GiB "
        f"are available. {' '.join(advice)}"
    )


@cache
def _total_bytes(device: torch.device) -> int:
    return int(management.get_total_memory(device))


def _usable(free: float) -> int:
    return max(int(free - management.extra_reserved_memory()) // _GRAIN * _GRAIN, 0)


def _fit(call: Call, budget: int, limit: str) -> Plan:
    try:
        return fit(call, budget)
    except BudgetTooSmall as error:
        least = math.ceil(100 * error.floor / GIB) / 100
        raise ValueError(
            f"Halo needs at least {least:.2f} GiB of VRAM at this resolution, and {limit} allows "
            f"{budget / GIB:.2f}."
        ) from None
