"""Registers an op with torch in its two forms, so that torch.compile can trace either."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def register(
    name: str,
    arguments: str,
    allocate: Callable[..., Tensor],
    run: Callable[..., None],
    allocation: str = "",
) -> None:
    """Defines ``halo::name``, which allocates its result, and the mutating ``halo::name_out``.

    ``run`` takes the arguments and ``out``, in order. ``allocate`` takes the arguments by name,
    and one more if ``allocation`` declares it; it is also the fake. Defining an op again replaces
    it, which is what happens when the pack is imported under two names.
    """
    declared = ", ".join(filter(None, (arguments, allocation)))
    names = [argument.split()[-1] for argument in declared.split(",")]

    def allocate_by_name(*values: object) -> Tensor:
        return allocate(**dict(zip(names, values, strict=True)))

    def run_allocating(*values: object) -> Tensor:
        out = allocate_by_name(*values)
        run(*(values[:-1] if allocation else values), out)
        return out

    allocating = torch.library.custom_op(
        f"halo::{name}", run_allocating, mutates_args=(), schema=f"({declared}) -> Tensor"
    )
    allocating.register_fake(allocate_by_name)
    mutating = torch.library.custom_op(
        f"halo::{name}_out",
        run,
        mutates_args=("out",),
        schema=f"({arguments}, Tensor(a!) out) -> ()",
    )
    mutating.register_fake(lambda *values: None)
