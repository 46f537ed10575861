"""One reader a family: a module tree's parameter names and shapes in, programs out. Private."""

from __future__ import annotations

import torch

from . import cogvideox, hunyuan, hunyuan15, kl, ltx, minimax, mochi, seedvr2, wan21, wan22
from .reader import Family, Tree, Unrecognised

_READERS = (seedvr2, wan21, wan22, ltx, hunyuan15, kl, hunyuan, cogvideox, mochi, minimax)


def recognise(model: torch.nn.Module) -> Family:
    """Raises Unrecognised, saying what it met."""
    tree = Tree(model)
    for reader in _READERS:
        if reader.matches(tree):
            family: Family = reader.read(tree)
            return family
    known = ", ".join(reader.NAME for reader in _READERS)
    raise Unrecognised(f"{type(model).__name__} is not one of the VAEs that Halo knows ({known})")
