"""What the readers share: a view of the module tree, and a builder that accounts for all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...engine.program import (
    Attention,
    Conv,
    History,
    Input,
    Norm,
    Output,
    Program,
    Stage,
    Upsample,
)
from ...engine.rewrite import rewrite
from ...kernels_native._frames import NormShape

#: Zeros after the last row and column only, as strided convolutions have them.
TRAILING = ((0, 1), (0, 1))


class Unrecognised(Exception):
    """The message says what was met."""


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Half:
    """A decoder or an encoder, and what the host's own method does around the network."""

    program: Program
    #: From the method's argument to the network's ``[N, C, T, H, W]``, and from its result back.
    enter: Callable[[Tensor], Tensor] = _unchanged
    leave: Callable[[Tensor], Tensor] = _unchanged


@dataclass(frozen=True)
class Family:
    name: str
    decode: Half
    encode: Half


class Tree:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}

    def has(self, prefix: str) -> bool:
        return any(name == prefix or name.startswith(prefix + ".") for name in self.shapes)

    def children(self, prefix: str) -> Iterator[str]:
        """``prefix.0``, ``prefix.1`` and so on, for as long as they have parameters."""
        index = 0
        while self.has(f"{prefix}.{index}"):
            yield f"{prefix}.{index}"
            index += 1

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise Unrecognised(f"it has no parameter {name}")
        return self.shapes[name]


class Builder:
    """Each method adds stages and returns the index of the last."""

    def __init__(self, tree: Tree, first: Input, history: History) -> None:
        self.tree, self.history = tree, history
        self.stages: list[Stage] = [first]
        self._used: set[str] = set()

    def channels(self, index: int) -> int:
        return self.stages[index].channels

    def norm(self, layer: str, source: int, shape: NormShape, gain: str = "weight") -> Norm:
        channels, found = self.channels(source), self._take(layer, gain)
        if found[0] != channels or any(size != 1 for size in found[1:]):
            raise Unrecognised(f"{layer}.{gain} is {list(found)}, for {channels} channels")
        if channels % 8 or channels % shape.groups:
            raise Unrecognised(
                f"{layer} has {channels} channels, not a multiple of 8 and its groups"
            )
        return Norm(shape, layer)

    def conv(self, source: int, *layers: str, **fields: Any) -> int:
        """Kernel and channels come from the weights; the padding keeps the size unless given."""
        shapes = [self._take(layer) for layer in layers]
        depth, height, width = (1, 1, 1, *shapes[0][2:])[-3:]
        for layer, shape in zip(layers, shapes, strict=True):
            if (
                shape[1:] != (self.channels(source), *shapes[0][2:])
                or max(depth, height, width) > 3
            ):
                raise Unrecognised(
                    f"{layer} is {list(shape)}, after {self.channels(source)} channels"
                )
            mode = getattr(self.tree.model.get_submodule(layer), "padding_mode", "zeros")
            if mode != "zeros":
                raise Unrecognised(f"{layer} has {mode} padding")
        fields.setdefault("channels", sum(shape[0] for shape in shapes) // fields.get("split", 1))
        fields.setdefault("padding", ((height // 2,) * 2, (width // 2,) * 2))
        conv = Conv(source, layers, kernel=(depth, height, width), history=self.history, **fields)
        if conv.residual is not None and self.channels(conv.residual) != conv.channels:
            raise Unrecognised(f"{layers[0]} does not match the width of its skip connection")
        return self._add(conv)

    def upsample(self, source: int, frames: int = 1, expansion: str | None = None) -> int:
        channels = (
            self.channels(source) if expansion is None else self._take(expansion)[0] // (4 * frames)
        )
        return self._add(Upsample(source, channels, frames, expansion))

    def attention(self, source: int, norm: Norm, qkv: tuple[str, ...], out: str) -> int:
        mixed = self._add(Attention(self.conv(source, *qkv, norm=norm), self.channels(source)))
        return self.conv(mixed, out, residual=source)

    def finish(self, last: int, prefixes: tuple[str, ...]) -> Program:
        """Every parameter under ``prefixes`` must have been read."""
        for name in self.tree.shapes:
            if name.startswith(prefixes) and name not in self._used:
                raise Unrecognised(f"Halo does not know what its parameter {name} does")
        return rewrite(Program(tuple(self.stages), Output(last, self.channels(last))))

    def _take(self, layer: str, weight: str = "weight") -> tuple[int, ...]:
        self._used.update((f"{layer}.{weight}", f"{layer}.bias"))
        return self.tree.shape(f"{layer}.{weight}")

    def _add(self, stage: Stage) -> int:
        self.stages.append(stage)
        return len(self.stages) - 1
