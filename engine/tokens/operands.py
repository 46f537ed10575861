"""Turns a stage's layer names into the tensors that the token ops take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

from torch import Tensor

from ...kernels_native import tokens
from ..execute import Weights
from .stages import Attention, FeedForward, Head, Stage


class TokenWeights(Weights, Protocol):
    def linear(self, name: str) -> AbstractContextManager[tokens.Linear]:
        """A linear layer on the device, in 8 bits if it is run so, until the context ends."""

    def plain(self, name: str) -> Tensor:
        """A parameter that belongs to no layer, on the device."""


class Operands:
    """Vectors are copied once, up front: fetching one from the host would stall the stream."""

    def __init__(self, weights: TokenWeights, stages: Iterable[Stage | Head]) -> None:
        self._weights = weights
        self._vectors: dict[str, tuple[Tensor, Tensor | None]] = {}
        self._gates: dict[str, Tensor] = {}
        for stage in stages:
            if isinstance(stage, Attention | FeedForward | Head):
                self.norm(stage)
            if isinstance(stage, Attention | FeedForward) and stage.gate:
                self._gates[stage.gate] = weights.plain(stage.gate)
            if isinstance(stage, Attention):
                self.head_norm(stage)

    def vectors(self, layer: str) -> tuple[Tensor, Tensor | None]:
        if layer not in self._vectors:
            with self._weights.layer(layer) as (weight, bias):
                self._vectors[layer] = weight.clone(), None if bias is None else bias.clone()
        return self._vectors[layer]

    def norm(self, stage: Attention | FeedForward | Head) -> tokens.Norm:
        kind, eps, layer = stage.norm
        return tokens.Norm(kind, eps, *self.vectors(layer))

    def head_norm(self, stage: Attention) -> tokens.HeadNorm:
        eps, gains = stage.head_norm
        return tokens.HeadNorm(eps, *(self.vectors(layer)[0] for layer in gains))

    def gate(self, stage: Attention | FeedForward) -> Tensor | None:
        return self._gates[stage.gate] if stage.gate else None

    @contextmanager
    def linears(self, stage: Stage | Head) -> Iterator[list[tokens.Linear]]:
        with ExitStack() as held:
            yield [held.enter_context(self._weights.linear(each.layer)) for each in stage.linears]


def split_heads(stage: Attention, qkv: Tensor) -> tuple[Tensor, ...]:
    """From ``[..., channels]`` to q, k and v, which are ``[..., heads, width]`` views."""
    if stage.by_head:
        return qkv.unflatten(-1, (stage.heads, 3, -1)).unbind(-2)
    return qkv.unflatten(-1, (3, stage.heads, -1)).unbind(-3)
