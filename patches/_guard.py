"""Checks a reader against the host's own code, once for each loaded model.

Readers go by parameter names, and ComfyUI can change what a network computes without renaming
anything. A tiny clip through both shows that before a user's picture does.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch

from ..engine.budget import fit
from ..engine.plan import Call, output_size
from ..engine.program import Size
from ..engine.run import into, run
from ..engine.target import Target
from ._memory import is_out_of_memory
from ._weights import HostWeights
from .families.reader import Half

# Of the result's root mean square; stock's own rounding is a fifth of these or less.
_TOLERANCES = {torch.bfloat16: 0.15, torch.float16: 0.02, torch.float32: 0.02}

_verdicts: WeakKeyDictionary[torch.nn.Module, dict[object, str | None]] = WeakKeyDictionary()


def disagreement(
    model: torch.nn.Module, operation: str, half: Half, target: Target, device: torch.device
) -> str | None:
    """How the two differ, or None. The model must be loaded."""
    verdicts = _verdicts.setdefault(model, {})
    if operation not in verdicts:
        verdicts[operation] = _compare(model, operation, half, target, device)
    return verdicts[operation]


def _compare(
    model: torch.nn.Module, operation: str, half: Half, target: Target, device: torch.device
) -> str | None:
    generator = torch.Generator().manual_seed(0)
    probe = torch.rand((1, *half.probe), generator=generator, device="cpu")
    probe = (2 * probe - 1).to(device, target.dtype)
    # Both draw the same noise, if any, and the caller's seed still gives the picture it would have.
    devices = [device] if device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):
            theirs = getattr(model, operation)(probe.clone()).to("cpu", torch.float32)
    except Exception as refusal:  # a newer model may count on something that its wrapper sets
        if is_out_of_memory(refusal):
            raise
        return f"ComfyUI's {operation} refuses a test clip ({refusal})"
    with torch.no_grad(), torch.random.fork_rng(devices):
        clips = half.prepare(half.enter(probe), device, target.dtype)

    size, program = Size(*clips.shape[2:]), half.program
    ours = theirs.new_empty((len(clips), *output_size(program, size), program.output.channels))
    plan = fit(Call(program, size, len(clips), target), None)
    weights = HostWeights(model, device, target.dtype, half.derived)
    run(plan, weights, device, clips.movedim(1, -1), into(ours))
    ours = half.leave(ours.movedim(-1, 1), probe.shape)
    if ours.shape != theirs.shape:
        return f"ComfyUI's {operation} gives shape {list(theirs.shape)}, not {list(ours.shape)}"
    error = ((ours - theirs).norm() / theirs.norm()).item()
    # A result that is not finite proves nothing about the reader, and is caught on the real call.
    if error > _TOLERANCES[target.dtype] and ours.isfinite().all():
        return f"on a test clip, its {operation} differs from ComfyUI's by {error:.0%}"
    return None
