"""``patch_vae``: a copy of ComfyUI's VAE wrapper whose decode and encode run on the engine.

The module tree is shared with the original and is only ever read. The copy's class overrides the
wrapper's methods, to stream frames in and out and to keep stock's tiles away. Its
``first_stage_model`` is a stand-in that is right on its own, for code that drops the class.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...engine.execute import Feed, OpenFrames
from ...kernels_native.util import GIB
from .. import records
from ..families import Network
from ..guards import wrapper_checks
from ..memory import vram
from . import value_ranges
from .call import Work
from .options import Options
from .outputs import Filled, Frames, Streamed, empty_result, require_ram
from .patch import Declined, Final, Patch
from .reading import network_of
from .stand_in import StandIn

if TYPE_CHECKING:  # the mixin reads the wrapper's attributes
    from comfy.sd import VAE as _Wrapper
else:
    _Wrapper = object

__all__ = ["decode_stream", "encode_stream", "patch_quietly", "patch_vae", "unpatched"]

_log = logging.getLogger("halo")
_OnHalo = Callable[[Network, Tensor], Any]
_Warn = Callable[[str], None]


def patch_vae(
    vae: Any,
    *,
    precision: str = "auto",
    encode_precision: str = "full",
    vram_budget_gb: float = 0,
    if_too_large: str = "blend_tiles",
) -> Any:
    """Returns a patched copy of a ``comfy.sd.VAE``, and leaves ``vae`` as it was.

    A VAE that Halo does not know still gives a copy, which runs ComfyUI's own code. Patching a
    patched VAE replaces its options.
    """
    options = Options(precision, encode_precision, vram_budget_gb, if_too_large)
    if not (hasattr(vae, "decode") and hasattr(vae, "encode")):
        raise TypeError(
            f"vae must be a ComfyUI VAE, not {type(vae).__name__}. Connect it to Load VAE, or to a "
            "checkpoint loader's VAE."
        )
    if hasattr(vae, "throw_exception_if_invalid"):
        vae.throw_exception_if_invalid()
    patched = _patched(Patch(unpatched(vae), options))
    if not patched.halo.active:
        _log.warning("Halo: %s", patched.halo.summary)
    return patched


def patch_quietly(vae: Any, owner: str, vram_budget_gb: float) -> Any:
    """A patched copy with the defaults. None for a VAE that is patched already, even if a later
    node has rebuilt its wrapper, and for anything but a VAE of a known family."""
    if unpatched(vae) is not vae:
        return None
    patch = Patch(vae, Options(vram_budget_gb=vram_budget_gb), owner)
    return _patched(patch) if patch.family_name else None


def decode_stream(
    vae: Any,
    latent: Tensor,
    on_frames: Callable[[Tensor], object],
    *,
    on_start: Callable[[int], object] | None = None,
    vram_per_pixel: int = 0,
    warn: _Warn = lambda message: None,
    tiling: Mapping[str, Any] | None = None,
) -> None:
    """Calls ``on_frames`` with float32 ``[n, H, W, C]``, in order, clip after clip.

    On an exact plan that happens on a worker thread while decoding goes on, and each tensor is
    valid only during the call. Tiles, and any other VAE, decode the whole latent first.
    ``on_start`` is told first how many frames will come.

    The frames are on the CPU, unless ``on_frames`` asks for VRAM to work in, in bytes for each
    pixel of one frame. Then they are on the VAE's device wherever the budget has that much room.

    With ``tiling``, the keywords of ``decode_tiled``, that is the method that Halo stands in for.
    """
    frames, patch = Frames(on_frames, on_start, vram_per_pixel), getattr(vae, "halo", None)
    method, keywords = ("decode", {}) if tiling is None else ("decode_tiled", tiling)
    with _warning_of_stock(warn):
        if isinstance(vae, _Patched) and method not in vars(vae):
            pictures = vae._attempt(method, partial(vae._stream, frames, warn), latent, **keywords)
        else:
            pictures = getattr(vae, method)(latent, **keywords)
    if pictures is not None:
        device = torch.device(getattr(vae, "device", "cpu"))
        frames.offer_all(pictures, device, patch.options.budget_bytes if patch else 0)


def encode_stream(
    vae: Any, shape: tuple[int, ...], open_frames: OpenFrames, warn: _Warn = _log.warning
) -> Tensor:
    """What ``vae.encode`` makes of the clip ``[T, H, W, C]``, whose frames come in order.

    They are read on a worker thread, and again for each tile or retry. Where Halo does not run the
    encode, the whole clip is gathered in RAM, with a warning.
    """

    def gathered() -> Tensor:
        size = math.prod(shape) * torch.float32.itemsize
        try:
            require_ram(size, " Encode fewer frames, or use a VAE that Halo runs.", "whole clip")
        except Final as refusal:
            raise refusal.take() from None
        warn(f"This encode cannot stream, so the whole clip is held in RAM: {size / GIB:.2f} GiB.")
        clip = torch.empty(shape, dtype=torch.float32, device="cpu")
        with closing(open_frames()) as frames:
            for place, frame in zip(clip, frames, strict=True):
                management.throw_exception_if_processing_interrupted()
                place.copy_(frame)
        return clip

    with _warning_of_stock(warn):
        if not isinstance(vae, _Patched) or "encode" in vars(vae):
            return vae.encode(gathered())
        blank = torch.empty((), dtype=torch.float32, device="meta").expand(shape)
        ours = partial(vae._encode_fed, open_frames, gathered, warn)
        return vae._attempt("encode", ours, blank, stock_input=gathered)


@contextmanager
def _warning_of_stock(warn: _Warn) -> Iterator[None]:
    before = records.latest()
    yield
    if (record := records.latest()) and record is not before and record["ran_stock"]:
        warn(f"ComfyUI's own {record['operation']} ran, because {record['fallbacks'][0]}.")


def _pass_on(work: Work, warn: _Warn) -> None:
    for note in work.warnings:
        warn(f"{note[0].upper()}{note[1:].removesuffix('.')}.")


def unpatched(vae: Any) -> Any:
    """The wrapper without Halo, keeping what later nodes have set on it, such as its device."""
    model = getattr(vae, "first_stage_model", None)
    if not isinstance(vae, _Patched) and not isinstance(model, StandIn):
        return vae
    stock = _as_class(vae, vae._stock_class if isinstance(vae, _Patched) else type(vae))
    vars(stock).pop("halo", None)
    if isinstance(model, StandIn):
        stock.first_stage_model = model.halo_model
    for name, value in vars(stock).items():
        if isinstance(value, _Estimate):
            vars(stock)[name] = value.stock
    return stock


def _patched(patch: Patch) -> Any:
    base: type = type(patch.stock)
    vae = _as_class(patch.stock, _patched_class(base))
    vae.halo = patch
    vae._stand_in()
    return vae


def _as_class(vae: Any, cls: type) -> Any:
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(vae))
    return twin


@cache
def _patched_class(base: type) -> type:
    members: dict[str, Any] = {"_stock_class": base}
    if hasattr(base, "clone"):
        members["clone"] = _clone
    return type(f"Halo{base.__name__}", (_Patched, base), members)


def _clone(vae: _Patched, *arguments: Any, **keywords: Any) -> Any:
    """Core's ``clone`` builds a plain VAE from a fixed list of attributes."""
    stock = unpatched(vae).clone(*arguments, **keywords)
    return _patched(Patch(stock, vae.halo.options, vae.halo.owner))


class _Estimate:
    """``memory_used_decode`` or ``memory_used_encode``: Halo's need where Halo would run."""

    def __init__(self, vae: _Patched, operation: str, stock: Callable[..., float]) -> None:
        self._vae, self._operation, self.stock = vae, operation, stock

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> float:
        vae, operation = self._vae, self._operation
        try:
            wrapper_checks.check_wrapper(vae, vae._stock_class, operation, vae._model)
            x = torch.empty(1, *shape[1:], device="meta")
            work = vae._work(operation, network_of(vae._model, operation), x)
            _, wanted = vram.declared(work.problem, vae, vae.halo.options.budget_bytes)
        except Exception:  # the call itself will meet this too, run stock, and say why
            return self.stock(shape, dtype)
        return max(wanted, 1)


def _estimate(operation: str) -> property:
    """The instance keeps stock's estimate, so a copy that loses Halo does not keep Halo's."""
    name = f"memory_used_{operation}"

    def get(vae: _Patched) -> _Estimate:
        return _Estimate(vae, operation, getattr(unpatched(vae), name))

    def put(vae: _Patched, value: Callable[..., float]) -> None:
        vae.__dict__[name] = value

    return property(get, put)


class _Patched(_Wrapper):
    """Mixed into the wrapper's class. Reads the wrapper's attributes afresh on every call."""

    halo: Patch
    _stock_class: type

    memory_used_decode = _estimate("decode")
    memory_used_encode = _estimate("encode")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "first_stage_model":  # Select VAE Device takes it from the patcher
            self._stand_in()

    def decode(self, samples_in: Tensor, *options: Any, **keywords: Any) -> Tensor:
        is_plain = all(option in (None, {}) for option in (*options, *keywords.values()))
        ours = self._decode if is_plain else _decline_options
        return self._attempt("decode", ours, samples_in, *options, **keywords)

    def encode(self, pixel_samples: Tensor, *options: Any, **keywords: Any) -> Tensor:
        ours = _decline_options if options or keywords else self._encode
        return self._attempt("encode", ours, pixel_samples, *options, **keywords)

    def decode_tiled(self, samples: Tensor, *tiling: Any, **keywords: Any) -> Tensor:
        return self._attempt("decode_tiled", self._decode, samples, *tiling, **keywords)

    def encode_tiled(self, pixel_samples: Tensor, *tiling: Any, **keywords: Any) -> Tensor:
        return self._attempt("encode_tiled", self._encode, pixel_samples, *tiling, **keywords)

    def _stand_in(self) -> None:
        model: Any = getattr(self, "first_stage_model", None)
        is_loaded = model is getattr(getattr(self, "patcher", None), "model", False)
        if is_loaded and not isinstance(model, StandIn) and self.halo.family_name:
            super().__setattr__("first_stage_model", StandIn(model, self.halo))

    @property
    def _model(self) -> Any:
        model = getattr(self, "first_stage_model", None)
        return model.halo_model if isinstance(model, StandIn) else model

    def _attempt(
        self,
        method: str,
        ours: _OnHalo,
        x: Any,
        /,
        *more: Any,
        stock_input: Callable[[], Tensor] | None = None,
        **keywords: Any,
    ) -> Any:
        operation = method.partition("_")[0]

        def on_halo() -> Any:
            wrapper_checks.check_wrapper(self, self._stock_class, method, self._model)
            # Loading takes another branch's patches off the shared tree, and puts ours on.
            if self.patcher.object_patches_backup or self.patcher.injections:
                vram.load(self, 0)
            network = network_of(self._model, operation)
            if not isinstance(x, Tensor) or x.is_nested or not x.is_floating_point():
                raise Declined("its input is not a plain tensor of floating-point values")
            return ours(network, x)

        def on_stock() -> Any:
            given = stock_input() if stock_input else x
            # From the class, since a later node's wrapper on the instance may be the caller.
            return getattr(self._stock_class, method)(unpatched(self), given, *more, **keywords)

        is_video = getattr(self, "latent_dim", 0) == 3 and not getattr(self, "not_video", False)
        picture_of = partial(records.Picture.of, channels_last=True, batch_is_time=is_video)
        return self.halo.attempt(operation, x, on_halo, on_stock, picture_of)

    def _work(self, operation: str, network: Network, x: Tensor) -> Work:
        return Work(self.halo, operation, self._model, network, self.device, self.vae_dtype, x)

    def _empty(self, work: Work, channels_last: bool) -> Tensor:
        return empty_result(
            work.result_shape, self.vae_output_dtype(), self.output_device, channels_last
        )

    def _picture_values(self, work: Work) -> Any:
        channels = work.result_shape[-1]
        return value_ranges.recognise(
            self.process_output, value_ranges.TO_PICTURE, channels, in_place=True
        )

    def _decode(self, network: Network, latent: Tensor, work: Work | None = None) -> Tensor:
        work = work or self._work("decode", network, latent)
        values, result = self._picture_values(work), self._empty(work, channels_last=True)
        work.run(self, Filled(result, values or value_ranges.IDENTITY))
        result = network.postprocess(result.movedim(-1, 1), latent.shape)
        if values is None:
            self.process_output(result)
        return result.movedim(1, -1)

    def _stream(
        self, frames: Frames, warn: _Warn, network: Network, latent: Tensor
    ) -> Tensor | None:
        """Returns the pictures if they could not be handed on as they were made."""
        work, pictures = self._work("decode", network, latent), None
        if (values := self._picture_values(work)) is None:
            pictures = self._decode(network, latent, work)
        else:
            output = Streamed(frames, work.result_shape, values, work.device)
            work.run(self, output)
            pictures = output.blended
        _pass_on(work, warn)
        return pictures

    def _encode(self, network: Network, pixels: Tensor, warn: _Warn = lambda _: None) -> Tensor:
        pixels = self._as_model_takes(self.vae_encode_crop_pixels(pixels))
        values = self._pixel_values(pixels)
        work = self._work("encode", network, pixels if values else self.process_input(pixels))
        return self._latent(work, values or value_ranges.IDENTITY, pixels.shape, warn)

    def _encode_fed(
        self,
        open_frames: OpenFrames,
        gathered: Callable[[], Tensor],
        warn: _Warn,
        network: Network,
        blank: Tensor,
    ) -> Tensor:
        """``blank`` has the clip's shape, and takes no memory."""

        def cropped() -> Generator[Tensor, None, None]:
            with closing(open_frames()) as frames, _final():
                yield from (self.vae_encode_crop_pixels(frame[None])[0] for frame in frames)

        frame = self.vae_encode_crop_pixels(blank[:1])
        pixels = self._as_model_takes(frame.expand(len(blank), -1, -1, -1))
        work, values = self._work("encode", network, pixels), self._pixel_values(pixels)
        if values is None or not work.can_be_fed:
            with _final():
                clip = gathered()
            return self._encode(network, clip, warn)
        work.feed = Feed(cropped, blank[0].nbytes)
        return self._latent(work, values, pixels.shape, warn)

    def _as_model_takes(self, pixels: Tensor) -> Tensor:
        pixels = pixels.movedim(-1, 1)
        if self.latent_dim == 3 and pixels.dim() < 5:
            return pixels.unsqueeze(2) if self.not_video else pixels.movedim(1, 0).unsqueeze(0)
        return pixels

    def _pixel_values(self, pixels: Tensor) -> Any:
        return value_ranges.recognise(
            self.process_input, value_ranges.TO_SIGNED, pixels.shape[1], False
        )

    def _latent(self, work: Work, values: Any, given: torch.Size, warn: _Warn) -> Tensor:
        result = self._empty(work, channels_last=False)
        work.run(self, Filled(result, value_ranges.IDENTITY), values)
        _pass_on(work, warn)
        latent = work.network.postprocess(result.movedim(-1, 1), given)
        format_encoded = getattr(self, "format_encoded", None)
        return latent if format_encoded is None else format_encoded(latent)


@contextmanager
def _final() -> Iterator[None]:
    """Stock would fare no better with frames that cannot be read."""
    try:
        yield
    except Exception as error:
        raise Final(error) from None


def _decline_options(network: Network, x: Tensor) -> Tensor:
    raise Declined("it was given options that Halo does not know")
