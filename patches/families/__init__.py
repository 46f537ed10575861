"""One reader a family: a module tree's parameter names and shapes in, programs out. Private."""

from __future__ import annotations

import torch

from . import seedvr2, wan21
from .reader import Family, Tree, Unrecognised

_READERS = (seedvr2, wan21)


def recognise(model: torch.nn.Module) -> Family:
    """Raises Unrecognised, saying what it met."""
    tree = Tree(model)
    for reader in _READERS:
        if reader.matches(tree):
            family: Family = reader.read(tree)
            return family
    known = ", ".join(reader.NAME for reader in _READERS)
    raise Unrecognised(f"{type(model).__name__} is not one of the VAEs that Halo knows ({known})")
