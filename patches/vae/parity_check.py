"""Checks a reading against ComfyUI's own code, before its first call.

Readers go by parameter names, and ComfyUI can change what a network computes without renaming
anything. A tiny clip through both shows that before a user's picture does.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...engine.execute import group_size, into
from ...engine.ir import Size
from ...engine.kinds import Problem, Target, fit, output_shape, run
from ..families import Network
from ..memory import COMFY_PINNING, is_out_of_memory
from .lent_weights import LentWeights
from .targets import safest

# Of the result's root mean square; stock's own rounding is a fifth of these or less.
_TOLERANCES = {torch.bfloat16: 0.15, torch.float16: 0.02, torch.float32: 0.02}
# Halo and ComfyUI round int8 activations at different points, and each is a percent or two off.
_QUANTIZED_TOLERANCE = 0.1

_verdicts: WeakKeyDictionary[Network, dict[object, str | None]] = WeakKeyDictionary()


class _Inconclusive(Exception):
    """Nothing was compared, so stock runs this call and the next one checks again."""


def disagreement(
    model: torch.nn.Module, operation: str, network: Network, target: Target, device: torch.device
) -> str | None:
    """Why ComfyUI's own code must run, or None. The model must be loaded.

    Running out of memory and Cancel propagate.
    """
    verdicts = _verdicts.setdefault(network, {})
    key = target.dtype, target.backend.name, target.fp16_accumulate
    if key not in verdicts:
        try:
            verdicts[key] = _compare(model, operation, network, target, device)
        except _Inconclusive as reason:
            return str(reason)
    return verdicts[key]


def _compare(
    model: torch.nn.Module, operation: str, network: Network, target: Target, device: torch.device
) -> str | None:
    shapes = network.probe, *network.more_probes
    found = (_compare_on(model, operation, network, target, device, shape) for shape in shapes)
    return next(filter(None, found), None)


def _compare_on(
    model: torch.nn.Module,
    operation: str,
    network: Network,
    target: Target,
    device: torch.device,
    shape: tuple[int, ...],
) -> str | None:
    generator = torch.Generator().manual_seed(0)
    probe = torch.rand((1, *shape), generator=generator, device="cpu")
    probe = (2 * probe - 1).to(device, target.dtype)
    # Both draw the same noise, if any, and the caller's seed still gives the picture it would have.
    devices = [device] if device.type == "cuda" else []
    running = "ComfyUI"
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):
            theirs = getattr(model, operation)(probe.clone()).to("cpu", torch.float32)
        running = "Halo"
        # The real call, too, is redone on the safest target when fp16 overflows.
        for attempt in dict.fromkeys((target, safest(target))):
            with torch.no_grad(), torch.random.fork_rng(devices):
                ours = on_engine(model, network, probe, attempt)
            if ours is not None:
                break
    except Exception as error:  # a newer model may count on something that its wrapper sets
        if is_out_of_memory(error) or isinstance(error, MemoryError):
            raise
        raise _Inconclusive(f"{running}'s {operation} failed on a test clip ({error})") from None

    if not theirs.isfinite().all():
        raise _Inconclusive(
            f"ComfyUI's {operation} of a test clip is not finite, so Halo's cannot be checked"
        )
    if ours is None:
        raise _Inconclusive(f"Halo's {operation} of a test clip is not finite")
    if ours.shape != theirs.shape:
        difference = f"has shape {list(ours.shape)}, and ComfyUI's {list(theirs.shape)}"
    else:
        distance, scale = (ours.double() - theirs).norm(), theirs.double().norm()
        is_quantized = bool(getattr(network.program, "quantized", ()))
        if distance <= max(_TOLERANCES[target.dtype], is_quantized * _QUANTIZED_TOLERANCE) * scale:
            return None
        difference = f"differs from ComfyUI's by {distance / scale:.0%}"
    return (
        f"Halo's {operation} of a test clip {difference}; another node or this version of ComfyUI "
        "may have changed what the VAE computes"
    )


def on_engine(
    model: torch.nn.Module, network: Network, probe: Tensor, target: Target, room: int | None = None
) -> Tensor | None:
    """The method's result on the CPU, if it is finite."""
    device, program = probe.device, network.program
    clips = network.prepare(network.preprocess(probe), device, target.dtype)
    size = Size(*clips.shape[2:])
    shape = len(clips), *output_shape(program, size)
    result = torch.full(shape, torch.nan, dtype=torch.float32, device="cpu")
    plan = fit(Problem(program, size, group_size(len(clips)), target), room)
    weights = LentWeights(model, device, target.dtype, network.derived)
    finite = run(plan, weights, device, clips.movedim(1, -1), into(result), pinning=COMFY_PINNING)
    result = network.postprocess(result.movedim(-1, 1), probe.shape)
    return result if finite and result.isfinite().all() else None
