"""The kernels of 8-bit attention: their parameters and sizes. Standard library only."""

from __future__ import annotations

WIDTH, TILE_KEYS = 128, 128
#: Of a head's ``Balance``, and of a ``CodeTile``.
BALANCE_BYTES, TILE_BYTES = 3 * 4 * WIDTH, 33 * 1024
#: How the balance draws its sample, and its signs.
SAMPLES, JITTER, SIGN_HASH = 512, 317, 0x9E3779B1
