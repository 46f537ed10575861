"""The norms' gains and shifts and the output's bias, gathered in fp32 at the start of a run."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import Tensor

from ..ir import Program, depth
from .arena import Arena
from .weights import Weights


class Vectors:
    """One copy moves them all, since a copy each would outlast a small image's arithmetic."""

    def __init__(self, program: Program, weights: Weights, arena: Arena) -> None:
        self._arena, self._bias_layer = arena, program.output.bias_layer
        self._places: dict[tuple[str | None, int], slice] = {}
        norms = (norm.layer for _, _, norm in program.norms)
        flat, end = [], 0
        with ExitStack() as held:
            # Norms have whole vectors of channels, so with the bias last, each starts aligned.
            for layer in filter(None, dict.fromkeys((*norms, self._bias_layer))):
                pair: tuple[Tensor | None, Tensor | None] = held.enter_context(weights.layer(layer))
                if layer == self._bias_layer:
                    pair = None, None if pair[1] is None else pair[1][: depth(program.output)]
                for which, values in enumerate(pair):
                    if values is not None:
                        flat.append(values.flatten())
                        self._places[layer, which] = slice(end, end := end + values.numel())
            if flat:
                arena.vectors[:end] = torch.cat(flat)

    def _get(self, layer: str | None, which: int) -> Tensor | None:
        place = self._places.get((layer, which))
        return None if place is None else self._arena.vectors[place]

    def affine(self, layer: str | None) -> tuple[Tensor | None, Tensor | None]:
        return self._get(layer, 0), self._get(layer, 1)

    @property
    def output_bias(self) -> Tensor | None:
        return self._get(self._bias_layer, 1)
