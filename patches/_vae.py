"""``patch_vae``: a copy of ComfyUI's VAE wrapper whose decode and encode run on the engine.

The module tree is shared with the original and is only ever read. The copy's class overrides the
wrapper's methods, for the streamed ends and to keep the host's blended tiles out. Its
``first_stage_model`` is a stand-in that is right on its own, for code that drops the class.
"""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..engine.run import into
from . import _foreign, _memory, _ranges
from ._call import Declined, Patch, Work, describe
from ._options import PRECISIONS, Options
from ._stand_in import StandIn
from ._stream import FrameStream
from .families import recognise
from .families.reader import Family, Unrecognised, padding_modes

__all__ = ["PRECISIONS", "decode_stream", "patch_vae"]

_log = logging.getLogger("halo")
_ESTIMATES = ("memory_used_decode", "memory_used_encode")


def patch_vae(
    vae: Any, *, precision: str = "full", encode_precision: str = "full", vram_budget_gb: float = 0
) -> Any:
    """Returns a patched copy of a ``comfy.sd.VAE``, and leaves ``vae`` as it was.

    A VAE that Halo does not know still gives a copy, which runs ComfyUI's own code. Patching a
    patched VAE replaces its options.
    """
    options = Options(precision, encode_precision, vram_budget_gb)
    if not (hasattr(vae, "decode") and hasattr(vae, "encode")):
        raise TypeError(f"vae must be a ComfyUI VAE, not {type(vae).__name__}")
    if hasattr(vae, "throw_exception_if_invalid"):
        vae.throw_exception_if_invalid()
    stock = _unpatched(vae)
    try:
        patch = Patch(stock, options, _family(stock))
        patch.padding_modes = padding_modes(stock.first_stage_model)
    except Unrecognised as error:
        patch = Patch(stock, options, None, str(error))
        _log.warning("Halo: %s", patch.summary)

    patched = _as_class(stock, _patched_class(stock.__class__))
    patched.halo = patch
    if patch.active:
        patched.first_stage_model = StandIn(stock.first_stage_model, patch)
        for name in _ESTIMATES:
            setattr(patched, name, partial(_estimate, patch, name.rpartition("_")[2]))
    return patched


def decode_stream(vae: Any, latent: Tensor, on_frames: Callable[[Tensor], object]) -> None:
    """Calls ``on_frames`` with CPU float32 ``[n, H, W, C]``, in order, clip after clip.

    On Halo that happens on a worker thread while decoding goes on, in constant RAM, and each
    tensor is valid only during the call. Any other VAE decodes the whole latent first.
    """
    if isinstance(vae, _Patched):
        try:
            return vae._stream(latent, on_frames)
        except Declined:
            pass
    pictures = vae.decode(latent)
    for frames in pictures.reshape(-1, *pictures.shape[-3:]).split(4):
        on_frames(frames.to("cpu", torch.float32))


def _family(vae: Any) -> Family:
    if problem := _foreign.in_wrapper(vae):
        raise Unrecognised(problem)
    return recognise(vae.first_stage_model)


def _as_class(vae: Any, cls: type) -> Any:
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(vae))
    return twin


def _unpatched(vae: Any) -> Any:
    """The wrapper without Halo, keeping what later nodes have set on it, such as its device."""
    model = getattr(vae, "first_stage_model", None)
    patch = (
        getattr(model, "halo", None) if isinstance(model, StandIn) else getattr(vae, "halo", None)
    )
    if not isinstance(patch, Patch):
        return vae
    stock = _as_class(vae, type(patch.stock)) if isinstance(vae, _Patched) else copy.copy(vae)
    vars(stock).pop("halo", None)
    if isinstance(model, StandIn) and not _foreign.replaces_methods(model):
        stock.first_stage_model = model.halo_model
    for name in _ESTIMATES if patch.active else ():
        setattr(stock, name, getattr(patch.stock, name))
    return stock


def _estimate(patch: Patch, operation: str, shape: tuple[int, ...], dtype: torch.dtype) -> float:
    stock = patch.stock
    try:
        x = torch.empty(1, *shape[1:], device="meta")
        call, _, _ = describe(patch, operation, x, stock.device, dtype)
        return _memory.declared(call, stock, patch.options.budget_bytes).bytes
    except (Declined, ValueError):
        return float(getattr(stock, f"memory_used_{operation}")(shape, dtype))


@cache
def _patched_class(base: type) -> type:
    return type(f"Halo{base.__name__}", (_Patched, base), {})


class _Patched:
    """Mixed into the wrapper's class. Reads the wrapper's attributes afresh on every call."""

    halo: Patch

    def decode(self, samples_in: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if any(arguments) or any(keywords.values()):
            reason = "decode was given options that Halo does not know"
            return self._stock("decode", "decode", reason, samples_in, arguments, keywords)
        return self._attempt("decode", "decode", samples_in, arguments, keywords)

    def decode_tiled(self, samples: Tensor, *tiling: Any, **keywords: Any) -> Tensor:
        return self._attempt("decode", "decode_tiled", samples, tiling, keywords)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        return self._attempt("encode", "encode", pixel_samples, (), {})

    def encode_tiled(self, pixel_samples: Tensor, *tiling: Any, **keywords: Any) -> Tensor:
        return self._attempt("encode", "encode_tiled", pixel_samples, tiling, keywords)

    def _attempt(
        self, operation: str, method: str, x: Tensor, arguments: tuple, keywords: dict[str, Any]
    ) -> Tensor:
        try:
            return self._decode(x) if operation == "decode" else self._encode(x)
        except Declined as declined:
            reason = str(declined)
        return self._stock(operation, method, reason, x, arguments, keywords)

    def _stock(
        self, operation: str, method: str, reason: str, x: Tensor, arguments: tuple, keywords: dict
    ) -> Tensor:
        own = partial(getattr(_unpatched(self), method), x, *arguments, **keywords)
        return self.halo.run_stock(operation, x, reason, own)

    def _work(self: Any, operation: str, x: Tensor) -> Work:
        self.halo.half(operation)
        model = _unpatched(self).first_stage_model
        if problem := _foreign.in_model(self, model):
            raise Declined(problem)
        if torch.is_grad_enabled() and x.requires_grad:
            raise Declined("gradients are wanted")
        return Work(self.halo, operation, model, self.device, self.vae_dtype, x)

    def _result(self: Any, work: Work, *maps: Any, channels_last: bool) -> Tensor:
        """Runs the work into a new ``[N, C, T, H, W]``, given its input and output value maps."""
        grant = _memory.load_and_plan(work.call, self, self.halo.options.budget_bytes)
        clips, *size, channels = work.result_shape
        dtype, device = self.vae_output_dtype(), torch.device(self.output_device)
        in_ram = math.prod(work.result_shape) * dtype.itemsize if device.type == "cpu" else 0
        _memory.check_ram(grant.plan, in_ram, work.operation)
        shape = (clips, *size, channels) if channels_last else (clips, channels, *size)
        result = torch.empty(shape, dtype=dtype, device=device)
        result = result.movedim(-1, 1) if channels_last else result
        destination = into(result.movedim(1, -1), maps[1])
        work.run(grant, lambda final: destination, maps[0])
        return result

    def _output_values(self: Any, work: Work) -> Any:
        channels = work.result_shape[-1]
        return _ranges.recognise(self.process_output, _ranges.TO_PICTURE, channels, in_place=True)

    def _decode(self: Any, latent: Tensor) -> Tensor:
        work = self._work("decode", latent)
        values = self._output_values(work)
        result = self._result(
            work, _ranges.IDENTITY, values or _ranges.IDENTITY, channels_last=True
        )
        result = self.halo.half("decode").leave(result, latent.shape)
        if values is None:
            self.process_output(result)
        return result.movedim(1, -1)

    def _encode(self: Any, pixels: Tensor) -> Tensor:
        half = self.halo.half("encode")
        pixels = self.vae_encode_crop_pixels(pixels).movedim(-1, 1)
        if self.latent_dim == 3 and pixels.dim() < 5:
            pixels = pixels.unsqueeze(2) if self.not_video else pixels.movedim(1, 0).unsqueeze(0)
        values = _ranges.recognise(self.process_input, _ranges.TO_SIGNED, pixels.shape[1], False)
        work = self._work("encode", self.process_input(pixels) if values is None else pixels)
        maps = values or _ranges.IDENTITY, _ranges.IDENTITY
        latent = half.leave(self._result(work, *maps, channels_last=False), pixels.shape)
        format_encoded = getattr(self, "format_encoded", None)
        return latent if format_encoded is None else format_encoded(latent)

    def _stream(self: Any, latent: Tensor, on_frames: Callable[[Tensor], object]) -> None:
        work = self._work("decode", latent)
        if (values := self._output_values(work)) is None:
            raise Declined("another node has changed how this VAE finishes its pictures")
        grant = _memory.load_and_plan(work.call, self, self.halo.options.budget_bytes)
        _memory.check_ram(grant.plan, 0, "decode")
        work.run(grant, FrameStream(on_frames, work.result_shape[2], values).destination)
