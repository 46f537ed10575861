"""Plans and runs either kind of program."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache

import torch
from torch import Tensor

from ..execute import Destination, Pinning, staged
from ..ir import Size
from ..plan import BudgetTooSmall
from . import tiled_plan, tiled_run, windowed_plan, windowed_run
from .operands import TokenWeights
from .plan import TokenPlan
from .programs import TiledProgram, TokenProgram
from .session import Session
from .target import TokenTarget
from .tiled_plan import TiledPlan
from .windowed_plan import WindowedPlan


@lru_cache(maxsize=8)
def candidates(
    program: TokenProgram, size: Size, clips: int, target: TokenTarget
) -> tuple[TokenPlan, ...]:
    """Every plan that may be run, the fastest first."""
    if isinstance(program, TiledProgram):
        return tuple(tiled_plan.candidates(program, size, clips, target))
    return tuple(windowed_plan.candidates(program, size, target))


def fit(
    program: TokenProgram, size: Size, clips: int, target: TokenTarget, budget: int | None
) -> TokenPlan:
    """Raises BudgetTooSmall, naming a budget that fits, as does any larger one."""
    plans = candidates(program, size, clips, target)
    for plan in plans:
        if budget is None or plan.bytes <= budget:
            return plan
    raise BudgetTooSmall(budget or 0, min(plan.bytes for plan in plans))


def run(
    plan: TokenPlan,
    weights: TokenWeights,
    device: torch.device,
    clips: Tensor,
    destination: Destination,
    on_progress: Callable[[float], None],
    pinning: Pinning,
) -> bool:
    """Takes any number of ``[T, H, W, C]`` clips. Returns whether every result was finite."""
    assert isinstance(plan, TiledPlan | WindowedPlan)
    program, memory = plan.program, plan.memory
    row = program.output_size(plan.size).width, program.head.channels
    with (
        staged(clips, destination, row, memory.input, memory.output, device, pinning) as ways,
        closing(Session(plan, program, weights, *ways, destination.values, on_progress)) as session,
    ):
        try:
            if isinstance(plan, TiledPlan):
                tiled_run.execute(plan, session, len(clips))
            else:
                windowed_run.execute(plan, session, len(clips), pinning)
            session.flush()
        except BaseException as error:
            # Their views would keep the workspace for as long as anything keeps the error.
            traceback.clear_frames(error.__traceback__)
            raise
        return session.is_finite()
