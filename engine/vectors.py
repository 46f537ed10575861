"""The norms' gains and shifts and the output's bias, gathered in fp32 at the start of a run."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import Tensor

from .filters import Weights
from .program import Conv, Modulate, Program, depth

#: The room that they are given.
VECTOR_BYTES = 2 << 20


class Vectors:
    """One copy moves them all, since a copy each would outlast a small image's arithmetic."""

    def __init__(self, program: Program, weights: Weights, room: Tensor) -> None:
        self._room, self._bias_layer = room, program.output.bias_layer
        self._places: dict[tuple[str | None, int], slice] = {}
        stages = (program.stages[index] for index in program.live)
        norms = (s.norm.layer for s in stages if isinstance(s, Conv | Modulate) and s.norm)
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
                room[:end] = torch.cat(flat)

    def _get(self, layer: str | None, which: int) -> Tensor | None:
        place = self._places.get((layer, which))
        return None if place is None else self._room[place]

    def affine(self, layer: str | None) -> tuple[Tensor | None, Tensor | None]:
        return self._get(layer, 0), self._get(layer, 1)

    @property
    def output_bias(self) -> Tensor | None:
        return self._get(self._bias_layer, 1)
