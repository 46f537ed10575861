"""Runs each kernel once, on a small ragged case, against its torch reference."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from . import _backend, _cache, _linear_selftest, _loader
from ._backend import Backend
from ._frames import (
    ConvJob,
    EmitJob,
    Filter,
    FilterShape,
    FilterValues,
    IngestJob,
    NormJob,
    NormShape,
    ValueMap,
)
from ._launch import card
from ._linear_selftest import Random
from ._variants import ATTENTION_KERNELS, CONV_TILES, ConvTile

_log = logging.getLogger(__name__)

#: The project's GPU tests have been run on these.
TESTED_CAPABILITIES = (90,)
_SIZE = (27, 21)
_TOLERANCE = 0.01

Case = Callable[[Random, bool], Tensor]


def _conv(tile: ConvTile, random: Random, native: bool) -> Tensor:
    # Three tap rows of the widest mma tile do not fit in shared memory.
    taps = 2 if (tile.backend, tile.channels) == ("mma", 64) else 3
    shape = FilterShape(
        tile.backend if native else "torch",
        64,
        tile.channels,
        (3, taps, taps),
        torch.float16,
        frames=tile.frames,
        skip_channels=32,
        skip_dtype=torch.bfloat16,
        half_accumulate=tile.half_accumulate,
    )
    weight, skip = random(tile.channels, 64, *shape.kernel) / 40, random(tile.channels, 32) / 6
    packed = Filter(shape, weight.new_empty(_backend.packed_bytes(shape), dtype=torch.uint8))
    _backend.pack(shape, FilterValues(weight, random(tile.channels), skip), packed.data)
    inputs, skips = random(shape.slices, *_SIZE, 64), random(tile.frames, *_SIZE, 32).bfloat16()
    residuals = random(tile.frames, *_SIZE, tile.channels)
    out = torch.full_like(residuals, torch.nan)
    frames = inputs.unbind(), out.unbind()
    _backend.convolve([ConvJob(packed, *frames, (1, 1), residuals.unbind(), skips.unbind())])
    return out


def _attention(channels: int, random: Random, native: bool) -> Tensor:
    x = random(2, *_SIZE, 3 * channels).unbind()
    out = x[0].new_full((2, *_SIZE, channels), torch.nan)
    Backend("wgmma" if native else "torch").attend(x, x, out.unbind())
    return out


def _norm(frames: int, random: Random, native: bool) -> Tensor:
    x = random(frames + 2, *_SIZE, 96)
    out = torch.full_like(x, torch.nan)
    shape = NormShape("rms", silu=True, eps=1e-6)
    job = NormJob(shape, x.unbind(), out.unbind(), random(96).float(), frames=frames)
    _other(native).normalise(job)
    return out


def _modulate(random: Random, native: bool) -> Tensor:
    x, by = random(2, *_SIZE, 96), random(2, 10, 7, 192).bfloat16()
    _other(native).modulate(x.unbind(), by.unbind(), 2)
    return x


def _stats(random: Random, native: bool) -> Tensor:
    x = random(2, *_SIZE, 128)
    out = x.new_full((2, 32, 2), torch.nan, dtype=torch.float32)
    _other(native).measure(NormShape("group", groups=32, eps=1e-6), x.unbind(), out.unbind())
    return out


def _ingest(random: Random, native: bool) -> Tensor:
    clip = random(2, *_SIZE, 3)
    out = clip.new_full((2, *_SIZE, 32), torch.nan)
    _other(native).ingest(IngestJob(clip.float(), out.unbind(), 3, ValueMap(2, -1)))
    return out


def _emit(random: Random, native: bool) -> Tensor:
    taps = random(3, *_SIZE, 32)
    out = taps.new_full((1, *_SIZE, 3), torch.nan, dtype=torch.float32)
    flag = taps.new_zeros(1, dtype=torch.int32)
    values = ValueMap(0.1, 0.5, 0, 1)
    _other(native).emit(EmitJob([taps.unbind()], out, 3, random(3).float(), values, flag))
    return out


def _copy(random: Random, native: bool) -> Tensor:
    x = random(18, *_SIZE, 24)
    out = torch.full_like(x, torch.nan)
    _other(native).copy(x.unbind(), out.unbind())
    return out


def _other(native: bool) -> Backend:
    return Backend("cudnn" if native else "torch")


_CASES: dict[str, Case] = {
    **{tile.name: partial(_conv, tile) for tile in CONV_TILES},
    "halo_conv_pack": partial(_conv, ConvTile("mma", 32, 24, 4)),
    **{name: partial(_attention, channels) for channels, name in ATTENTION_KERNELS.items()},
    "halo_norm_f1": partial(_norm, 1),
    "halo_norm_f2": partial(_norm, 2),
    "halo_norm_f4": partial(_norm, 4),
    "halo_norm_modulate": _modulate,
    "halo_norm_stats_partial": _stats,
    "halo_norm_stats_finish": _stats,
    "halo_frame_io_ingest": _ingest,
    "halo_frame_io_copy": _copy,
    "halo_frame_io_emit": _emit,
    **_linear_selftest.CASES,
}


def _check(case: Case, device: torch.device) -> str | None:
    def outcome(native: bool) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def random(*size: int) -> Tensor:
            return torch.randn(size, generator=generator, device="cpu").to(device, torch.float16)

        return case(random, native).float()

    try:
        ours, reference = outcome(True), outcome(False)
        error = ((ours - reference).abs().max() / reference.abs().max()).item()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as problem:
        return str(problem).splitlines()[0]
    return None if error <= _TOLERANCE else f"it is off by {error:.2g} of the largest value"


def run(device_index: int, among: tuple[str, ...] = tuple(_CASES)) -> dict[str, str | None]:
    """Tests every variant that the card can load: its name, then what is wrong or None."""
    choices = _loader.choices(device_index)
    names = [name for name in among if choices[name].route]
    device = torch.device("cuda", device_index)
    with torch.cuda.device(device), torch.no_grad():
        return {name: _check(_CASES[name], device) for name in names}


@cache
def failures(device_index: int, among: tuple[str, ...]) -> dict[str, str]:
    """The variants to switch off. A card that we have not tested is tested once, and remembered."""
    found = card(device_index)
    if found.capability in TESTED_CAPABILITIES:
        return {}
    key = f"self-test/{found.name}/{torch.version.cuda}/{_loader.route(device_index)}"
    key += f"/{'+'.join(among)}"
    # Only a pass is remembered: a failure may have been the moment's.
    if _cache.recall(key) is True:
        return {}
    failed = {name: problem for name, problem in run(device_index, among).items() if problem}
    for name, problem in failed.items():
        _log.warning("Halo: %s is off, because it failed its self-test: %s.", name, problem)
    if not failed:
        _cache.remember(key, True)
    return failed
