"""A VAE whose decode and encode run on the engine."""

from .forecast import model_file, needs, parse_size
from .options import IF_TOO_LARGE, PRECISIONS
from .wrapper import decode_stream, encode_stream, patch_quietly, patch_vae, unpatched

__all__ = [
    "IF_TOO_LARGE",
    "PRECISIONS",
    "decode_stream",
    "encode_stream",
    "model_file",
    "needs",
    "parse_size",
    "patch_quietly",
    "patch_vae",
    "unpatched",
]
