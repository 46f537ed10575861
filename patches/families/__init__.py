"""One reader a family: a module tree's parameter names and shapes in, programs out. Private."""

from __future__ import annotations

import torch

from . import cogvideox, hunyuan, hunyuan15, kl, ltx, minimax, mochi, seedvr2, wan21, wan22
from .reader import (
    Derivation,
    Family,
    Network,
    Reader,
    Tree,
    Unrecognised,
    Unsupported,
    WeightAndBias,
)

__all__ = [
    "Derivation",
    "Network",
    "Tree",
    "Unrecognised",
    "Unsupported",
    "WeightAndBias",
    "read",
    "reader_for",
    "recognise",
    "unknown",
]

_READERS: tuple[Reader, ...]
_READERS = (seedvr2, wan21, wan22, ltx, hunyuan15, kl, hunyuan, cogvideox, mochi, minimax)


def reader_for(tree: Tree) -> Reader | None:
    """Either network is enough. The decoder is asked first, since families share encoders."""
    by_decoder = (reader for reader in _READERS if reader.has_decoder(tree))
    by_encoder = (reader for reader in _READERS if reader.has_encoder(tree))
    return next(by_decoder, None) or next(by_encoder, None)


def unknown(model: object) -> str:
    known = ", ".join(reader.NAME for reader in _READERS)
    kind = type(getattr(model, "_orig_mod", model)).__name__
    return f"{kind} is not one of the VAEs that Halo knows ({known})"


def read(reader: Reader, tree: Tree, operation: str) -> Network | Unsupported:
    if not tree.has(f"{operation}r"):
        return Unsupported(f"this VAE has no {operation}r")
    try:
        return reader.decode(tree) if operation == "decode" else reader.encode(tree)
    except Unrecognised as error:
        return Unsupported(str(error))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        # Other nodes can set an attribute to anything at all.
        return Unsupported(
            f"its {operation}r has a layer or setting that Halo cannot read ({error})"
        )


def recognise(model: torch.nn.Module) -> Family:
    """Both networks, with no search for other nodes' code. Raises Unrecognised if neither reads."""
    tree = Tree(model)
    if (reader := reader_for(tree)) is None:
        raise Unrecognised(unknown(model))
    decode, encode = read(reader, tree, "decode"), read(reader, tree, "encode")
    if isinstance(decode, Unsupported) and isinstance(encode, Unsupported):
        raise Unrecognised(decode.reason)
    return Family(reader.name(tree), decode, encode)
