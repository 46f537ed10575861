"""What a reader is given, and what it gives back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from ...engine.execute import Weights
from ...engine.kinds import Program

WeightAndBias = tuple[Tensor, "Tensor | None"]


class Unrecognised(Exception):
    """The message says what was met."""


class Parameters(Weights, Protocol):
    device: torch.device

    def plain(self, name: str) -> Tensor:
        """A parameter that belongs to no layer, on the device and in fp32."""


Derivation = Callable[[Parameters], WeightAndBias]


def _unchanged(tensor: Tensor, *facts: object) -> Tensor:
    return tensor


@dataclass(frozen=True, eq=False)
class Network:
    """A decoder or an encoder, and what ComfyUI's own method does around the network."""

    program: Program
    #: The shape of one item of a small argument that exercises all of it.
    probe: tuple[int, ...]
    #: From the method's argument to the network's ``[N, C, T, H, W]``. It is also asked about
    #: tensors without values, and raises Unrecognised for a shape that is left to ComfyUI.
    preprocess: Callable[[Tensor], Tensor] = _unchanged
    #: From the network's result, and the argument's shape, to the method's result.
    postprocess: Callable[[Tensor, Sequence[int]], Tensor] = _unchanged
    #: Runs after ``preprocess``, once for each call, given ComfyUI's device and dtype.
    prepare: Callable[[Tensor, torch.device, torch.dtype], Tensor] = _unchanged
    #: The program's layers that are computed rather than stored.
    derived: Mapping[str, Derivation] = field(default_factory=dict)
    #: Further probes, where one that exercised everything would be slow.
    more_probes: tuple[tuple[int, ...], ...] = ()
    #: Of the method's result, where that is not its argument's.
    result_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Unsupported:
    """A network that is left to ComfyUI."""

    reason: str


@dataclass(frozen=True)
class Family:
    name: str
    decode: Network | Unsupported
    encode: Network | Unsupported


class Reader(Protocol):
    """A family's module. ``decode`` and ``encode`` each look at their own network only."""

    NAME: str

    def name(self, tree: Tree) -> str: ...
    def has_decoder(self, tree: Tree) -> bool: ...
    def has_encoder(self, tree: Tree) -> bool: ...
    def decode(self, tree: Tree) -> Network: ...
    def encode(self, tree: Tree) -> Network: ...


class Tree:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = getattr(model, "_orig_mod", model)
        # Without torch.compile's wrappers, so that a compiled VAE's family is still named.
        self.shapes = {
            name.replace("_orig_mod.", ""): tuple(value.shape)
            for name, value in model.named_parameters(remove_duplicate=False)
        }
        self.modules = dict(self.model.named_modules(remove_duplicate=False))
        paths = [name.split(".") for name in self.shapes]
        self._prefixes = {".".join(path[: n + 1]) for path in paths for n in range(len(path))}

    def has(self, prefix: str) -> bool:
        return prefix in self._prefixes

    def children(self, prefix: str) -> Iterator[str]:
        """Those of ``prefix.0``, ``prefix.1`` and so on that have parameters."""
        count = len(self.modules[prefix]._modules) if prefix in self.modules else 0
        return filter(self.has, (f"{prefix}.{index}" for index in range(count)))

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise Unrecognised(f"it has no parameter {name}")
        return self.shapes[name]

    def unwrapped(self, layer: str) -> str:
        """A causal convolution is often a module around the real one, which it calls ``conv``."""
        return f"{layer}.conv" if self.has(f"{layer}.conv.weight") else layer

    def rank(self, layer: str) -> int:
        """The dimensions of a layer's weight, or 0 without one."""
        return len(self.shapes.get(f"{layer}.weight", ()))

    def outputs(self, layer: str) -> int:
        return self.shape(f"{self.unwrapped(layer)}.weight")[0]

    def inputs(self, layer: str) -> int:
        return self.shape(f"{self.unwrapped(layer)}.weight")[1]

    def setting(self, module: str, name: str) -> Any:
        """A module's attribute, for what its parameters do not tell."""
        value = self._attribute(module, name)
        if isinstance(value, Tensor):  # whose values a fingerprint leaves out
            raise Unrecognised(f"{name} of {module or 'the model'} is a tensor, not a number")
        return value

    def expect(self, module: str, name: str, *values: object) -> None:
        """An attribute must have one of ``values``, if this version of ComfyUI has it at all."""
        value = getattr(self.modules.get(module), name, values[0])
        value = tuple(value) if isinstance(value, list) else value
        if isinstance(value, Tensor) or value not in values:
            raise Unrecognised(
                f"{name} of {module or 'the model'} is set to {value!r}, and Halo computes only "
                + " or ".join(map(repr, values))
            )

    def tensor(self, module: str, name: str) -> Callable[[], Tensor]:
        """Fetches a buffer when it is used: loading replaces it, and so may other nodes."""
        if not isinstance(self._attribute(module, name), Tensor):
            raise Unrecognised(f"{name} of {module or 'the model'} is not a tensor")
        owner = weakref.ref(self.model.get_submodule(module))
        return lambda: getattr(owner(), name)

    def _attribute(self, module: str, name: str) -> Any:
        try:
            return getattr(self.model.get_submodule(module), name)
        except AttributeError:
            raise Unrecognised(f"{module or 'it'} has no {name}") from None
