"""Runs a small input through ComfyUI and through the engine, in the VAE's dtype or in fp32."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ...engine.execute import group_size, into
from ...engine.ir import Size
from ...engine.kinds import Problem, Target, fit, output_shape, run
from ..families import Network
from ..memory import COMFY_PINNING
from .lent_weights import LentWeights
from .targets import in_fp32

_NARROW = (torch.float16, torch.bfloat16)
#: Those of a VAE's functions that refuse mixed dtypes. The rest promote their arguments.
_TAKE_WEIGHTS = frozenset(
    (F.conv1d, F.conv2d, F.conv3d, F.linear, F.group_norm, F.layer_norm, F.rms_norm, F.batch_norm)
) | {torch.cudnn_convolution, F.scaled_dot_product_attention}


def picture_like(shape: Sequence[int]) -> Tensor:
    """One item of this shape in -1..1, always the same, whose detail weakens as it gets finer.

    A trained encoder has never seen white noise, and may amplify its own rounding on it.
    """
    generator, axes = torch.Generator().manual_seed(0), tuple(range(1, len(shape)))
    noise = torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")
    cycles = [torch.fft.fftfreq(length, 1 / length, device="cpu") for length in shape[1:]]
    frequency = torch.stack(torch.meshgrid(cycles, indexing="ij")).norm(dim=0).clamp(min=1)
    picture = torch.fft.ifftn(torch.fft.fftn(noise, dim=axes) / frequency, dim=axes).real
    return (0.5 * picture / picture.std()).clamp(-1, 1)[None]


def on_stock(model: Module, operation: str, probe: Tensor) -> Tensor:
    """ComfyUI's own result, on the CPU."""
    with _same_noise(probe.device):
        return getattr(model, operation)(probe.clone()).to("cpu", torch.float32)


def on_stock_in_fp32(model: Module, operation: str, probe: Tensor) -> Tensor:
    """Each layer's weights are widened as it runs, so no fp32 copy of the model is made."""
    with _without_tf32(), _Widening():
        return on_stock(model, operation, probe.float())


def on_engine(
    model: Module, network: Network, probe: Tensor, target: Target, room: int | None = None
) -> Tensor | None:
    """The engine's result on the CPU, if it is finite."""
    device, program = probe.device, network.program
    with _same_noise(device):
        clips = network.prepare(network.preprocess(probe), device, target.dtype)
        size = Size(*clips.shape[2:])
        shape = len(clips), *output_shape(program, size)
        result = torch.full(shape, torch.nan, dtype=torch.float32, device="cpu")
        plan = fit(Problem(program, size, group_size(len(clips)), target), room)
        weights = LentWeights(model, device, target.dtype, network.derived)
        source = clips.movedim(1, -1)
        finite = run(plan, weights, device, source, into(result), pinning=COMFY_PINNING)
        result = network.postprocess(result.movedim(-1, 1), probe.shape)
    return result if finite and result.isfinite().all() else None


def on_engine_in_fp32(model: Module, network: Network, probe: Tensor, room: int) -> Tensor | None:
    """Runs the ops' torch references, which borrow one layer at a time."""
    with _without_tf32():
        target = in_fp32(network.program, probe.device)
        return on_engine(model, network, probe.float(), target, room)


@contextmanager
def _same_noise(device: torch.device) -> Iterator[None]:
    """Every run draws the same noise, and the caller's seed still gives the same picture."""
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


def _without_tf32() -> Any:
    return torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False)


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if function in _TAKE_WEIGHTS:
            arguments = [*map(_widened, arguments)]
            keywords = {name: _widened(value) for name, value in keywords.items()}
        return function(*arguments, **keywords)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value
