"""Any part of a large ``torch.randn``, without the rest of it.

On CUDA a kernel fills the tensor in rounds of four values a thread, and each round advances the
generator's offset by four. So a smaller draw from a later offset gives the same values.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...kernels_native.util import ceil_div

_BLOCK_THREADS, _DRAWN_AT_ONCE = 256, 4
_MOST_BYTES_A_KERNEL = 2**31


class Noise:
    """The values of ``torch.randn(count)`` from a fresh generator with this seed."""

    def __init__(self, count: int, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator(device).manual_seed(seed)
        self._round = count
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            blocks = card.max_threads_per_multi_processor // _BLOCK_THREADS
            self._round = card.multi_processor_count * blocks * _BLOCK_THREADS * _DRAWN_AT_ONCE
        self._whole = self._draw(count) if count <= self._round else None
        #: The values that each of torch's kernels fills, and the round that it starts with.
        self._kernels: list[tuple[range, int]] = []
        parts = list(_parts(range(count), dtype.itemsize))
        # Torch advances the generator for the whole tensor before it finds that it must split it.
        start = ceil_div(count, self._round) if len(parts) > 1 else 0
        for part in parts:
            self._kernels.append((part, start))
            start += ceil_div(len(part), self._round)

    def values(self, start: int, stop: int) -> Tensor:
        if self._whole is not None:
            return self._whole[start:stop]
        pieces = []
        for part, first_round in self._kernels:
            low, high = max(start, part.start) - part.start, min(stop, part.stop) - part.start
            if low < high:
                skipped, lead = divmod(low, self._round)
                self._generator.set_offset((first_round + skipped) * _DRAWN_AT_ONCE)
                drawn = self._draw((ceil_div(high, self._round) - skipped) * self._round)
                pieces.append(drawn[lead : lead + high - low])
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _draw(self, count: int) -> Tensor:
        return torch.randn(count, generator=self._generator, dtype=self._dtype, device=self._device)


def _parts(values: range, itemsize: int) -> Iterator[range]:
    """Torch halves a tensor until 32 bits address each part."""
    if (len(values) - 1) * itemsize + 1 < _MOST_BYTES_A_KERNEL:
        yield values
    else:
        yield from _parts(values[: len(values) // 2], itemsize)
        yield from _parts(values[len(values) // 2 :], itemsize)
