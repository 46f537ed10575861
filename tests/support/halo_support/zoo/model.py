"""Builds, loads and samples one small diffusion model, with stock ComfyUI alone."""

import contextlib
import copy
import functools
import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..diffusion import State, seeded_state

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Model:
    """One architecture. Shapes leave out the batch."""

    #: The name of its class in `comfy.supported_models`.
    kind: str
    #: What the loader would detect in a file, but with small sizes.
    config: dict[str, Any]
    #: The latent's shape, or a list with a shape for each stream.
    latent: Shape | list[Shape]
    #: The shape of the prompt's embedding.
    prompt: Shape
    #: The rest of the conditioning. A tuple stands for a seeded tensor of that shape.
    conditions: dict[str, Any] = field(default_factory=dict)
    #: Smaller arguments for constructors under `comfy.ldm` whose sizes the config cannot reach.
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The shapes of the checkpoint's tensors that lie outside the network.
    extras: dict[str, Shape] = field(default_factory=dict)
    #: The latent's batch size. Video U-Nets keep their frames there.
    batch: int = 1

    def state(self, drawn_on: str = "cpu") -> State:
        """Returns the same fp32 checkpoint on every call with the same device."""
        import comfy.ops

        config = self._model_config()
        config.set_inference_dtype(torch.float32, None)
        config.custom_operations = comfy.ops.disable_weight_init
        generator = torch.Generator().manual_seed(0)
        extras = {name: x[0] / 16 for name, x in _drawn(self.extras, generator).items()}
        # With dynamic VRAM, a layer has no weight until it is loaded.
        with self.recognised(), mock.patch("comfy.memory_management.aimdo_enabled", False):
            network = config.get_model(dict(extras)).diffusion_model
        indices = {k: x for k, x in network.state_dict().items() if not x.is_floating_point()}
        return seeded_state(network, drawn_on) | indices | extras

    def load(self, dtype: torch.dtype = torch.float32, state: State | None = None) -> Any:
        """Returns a ModelPatcher from the stock loader, with weights of `dtype`."""
        import comfy.sd

        state = self.state() if state is None else dict(state)
        with self.recognised():
            patcher = comfy.sd.load_diffusion_model_state_dict(state, {"dtype": dtype})
        if dtype.itemsize > 1 and patcher.model.get_dtype_inference() != dtype:
            patcher.model.manual_cast_dtype = dtype  # A CPU would compute in fp32.
        return patcher

    @contextlib.contextmanager
    def recognised(self) -> Iterator[None]:
        """Makes ComfyUI's loaders take any checkpoint for this model.

        Detection knows most models only at their real width.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                mock.patch.multiple(
                    "comfy.model_detection",
                    detect_unet_config=lambda *_, **__: {},
                    model_config_from_unet_config=lambda *_, **__: self._model_config(),
                )
            )
            for name, sizes in self.parts.items():
                part = pkgutil.resolve_name(f"comfy.ldm.{name}")
                smaller = _with_arguments(part.__init__, sizes)
                stack.enter_context(mock.patch.object(part, "__init__", smaller))
            yield

    def sample(
        self, patcher: Any, steps: int = 2, cfg: float = 1.0, seed: int = 0, **options: Any
    ) -> Tensor:
        """Returns the sampled latent. `options` go to `comfy.sample.sample`.

        Several streams come back as one tensor of shape (1, channels of the first, positions).
        """
        import comfy.nested_tensor
        import comfy.sample

        generator = torch.Generator().manual_seed(seed)
        noise = _drawn(self.latent, generator, self.batch)
        conditions, *prompts = _drawn([self.conditions, self.prompt, self.prompt], generator)
        if isinstance(noise, list):
            noise = comfy.nested_tensor.NestedTensor(noise)
        # A model embeds 1000 times its guidance, which bf16 holds exactly for this value.
        positive, negative = ([[prompt, {"guidance": 2.0} | conditions]] for prompt in prompts)
        options = {"disable_pbar": True, "seed": seed} | options
        result = comfy.sample.sample(
            patcher, noise, steps, cfg, "euler", "simple", positive, negative, noise * 0, **options
        )
        return _joined(result.unbind()) if result.is_nested else result

    def _model_config(self) -> Any:
        import comfy.supported_models

        kind = getattr(comfy.supported_models, self.kind)
        config = kind(copy.deepcopy(kind.unet_config | self.config))
        config.unet_config |= copy.deepcopy(self.config)  # Some classes impose their real sizes.
        return config


def _with_arguments(constructor: Any, sizes: dict[str, Any]) -> Any:
    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(constructor).bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update(sizes)
        constructor(*call.args, **call.kwargs)

    return construct


def _drawn(value: Any, generator: torch.Generator, batch: int = 1) -> Any:
    match value:
        case tuple():
            return torch.randn((batch, *value), generator=generator, device="cpu")
        case list():
            return [_drawn(item, generator, batch) for item in value]
        case dict():
            return {key: _drawn(item, generator) for key, item in value.items()}
        case SimpleNamespace():
            return SimpleNamespace(**_drawn(vars(value), generator))
    return value


def _joined(streams: list[Tensor]) -> Tensor:
    channels = streams[0].shape[1]
    padded = (torch.nn.functional.pad(x.flatten(), (0, -x.numel() % channels)) for x in streams)
    return torch.cat([x.view(1, channels, -1) for x in padded], dim=2)
