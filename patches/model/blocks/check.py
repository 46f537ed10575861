"""Checks a reader against ComfyUI's own block, before its first use.

A small twin of the block, with seeded weights, runs both ways in fp32 on the CPU. Rounding cannot
hide a difference there, as it could with the real weights in 8 bits.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ....kernels_native.tokens import select_tokens
from ...fingerprint import settings_of
from ..attention import SLOT
from ..recognition import is_linear
from .lender import Lender
from .spec import Draw, Reader
from .steps import Steps

_CPU = torch.device("cpu")
_TOLERANCE = 1e-4
_DIFFERS = "ComfyUI's block computes something other than the one that Halo knows"

_Run = Callable[..., Any]
_verdicts: dict[tuple[object, ...], _Run | str] = {}


def _kind(module: nn.Module) -> object:
    """What a twin's module has in common with the real one."""
    if is_linear(module):
        return nn.Linear
    for norm in (nn.LayerNorm, nn.RMSNorm):
        if isinstance(module, norm):
            return norm, module.elementwise_affine
    return type(module), *module._parameters, *module._buffers


def _switches(module: nn.Module) -> dict[str, Any]:
    """The attributes that a twin takes over. Whole numbers are sizes, and it has its own."""
    if is_linear(module):
        return {}
    own = settings_of(module).items()
    return {name: value for name, value in own if isinstance(value, bool | float | str | None)}


def functions_beside(block: nn.Module) -> list[int]:
    """Changes when a pack replaces a function in the file that defines the block."""
    return list(map(id, vars(sys.modules[type(block).__module__]).values()))


def verdict(reader: Reader, block: nn.Module) -> _Run | str:
    """The reader's run that computes what this block does, or why there is none."""
    form = [(name, _kind(each), *_switches(each).items()) for name, each in block.named_modules()]
    key = (*form, *functions_beside(block))
    if key not in _verdicts:
        try:
            with torch.inference_mode(), _CPU:
                _verdicts[key] = _check(reader, block)
        except Exception as error:
            # A later ComfyUI's block may be built or called in any other way.
            _verdicts[key] = f"the check against ComfyUI's block could not run ({error!r})"
    return _verdicts[key]


def _plain_attention(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """The user's own choice may run only on a GPU."""
    return host.attention_pytorch(*arguments, **keywords)


def _check(reader: Reader, block: nn.Module) -> _Run | str:
    with torch.device("meta"):
        twin = reader.twin(block)
    real, small = dict(block.named_modules()), dict(twin.named_modules())
    if real.keys() != small.keys() or any(_kind(real[name]) != _kind(small[name]) for name in real):
        return _DIFFERS
    for name, module in small.items():
        vars(module).update(_switches(real[name]))
        if is_linear(module):
            module.comfy_force_forward = True  # later ComfyUI then calls it
    draw, state = Draw(), {}
    for name, parameter in twin.state_dict().items():
        is_matrix = name.endswith("weight") and parameter.dim() == 2
        state[name] = draw(*parameter.shape) / (parameter.shape[1] ** 0.5 if is_matrix else 2)
    twin.load_state_dict(state, assign=True)
    twin.requires_grad_(False)

    def example() -> dict[str, Any]:
        return reader.example(twin, Draw()) | {"transformer_options": {SLOT: _plain_attention}}

    wanted = tree_leaves(twin.forward(**example()))
    ops = select_tokens(_CPU, torch.float32)
    for run in reader.runs:
        steps = Steps(ops, Lender(ops, wanted[0], {}), lambda x: False)
        pairs = zip(tree_leaves(run(steps, twin, **example())), wanted, strict=True)
        if all((got - due).abs().max() <= _TOLERANCE * due.abs().max() for got, due in pairs):
            return run
    return _DIFFERS
