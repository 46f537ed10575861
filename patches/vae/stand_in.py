"""The patched VAE's ``first_stage_model``, for callers that go past the wrapper's own methods."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..guards import wrapper_checks
from ..records import Picture
from . import value_ranges
from .call import Work
from .outputs import Filled
from .patch import Declined, Patch
from .reading import network_of

_METHODS = ("decode", "encode", "decode_tiled", "encode_tiled")


class StandIn:
    """Is the real model in everything but decoding and encoding. What another node sets on it is
    set on the real model, as it would be without Halo."""

    halo_model: Any
    halo: Patch

    def __init__(self, model: torch.nn.Module, patch: Patch) -> None:
        vars(self).update(halo_model=model, halo=patch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Other nodes tell VAEs apart with ``isinstance``."""
        return type(self.halo_model)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.halo_model, name)
        return _Method(self.halo_model, self.halo, name, found) if name in _METHODS else found

    def __setattr__(self, name: str, value: Any) -> None:
        # A node that undoes its patch puts back what it took.
        setattr(self.halo_model, name, value.stock if isinstance(value, _Method) else value)

    def __delattr__(self, name: str) -> None:
        delattr(self.halo_model, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.halo_model(*arguments, **keywords)

    def __copy__(self) -> StandIn:
        return StandIn(copy.copy(self.halo_model), self.halo)

    def __deepcopy__(self, memo: dict[int, Any]) -> StandIn:
        return StandIn(copy.deepcopy(self.halo_model, memo), copy.deepcopy(self.halo, memo))


@dataclass(frozen=True)
class _Method:
    """Keeps the model's own method as it was when this was taken, since a node may then wrap this
    and put its wrapper in that method's place."""

    model: torch.nn.Module
    patch: Patch
    name: str
    stock: Callable[..., Any]

    def __call__(self, x: Tensor, *arguments: Any, **keywords: Any) -> Any:
        operation, _, tiled = self.name.partition("_")
        stock = partial(self.stock, x, *arguments, **keywords)
        if tiled:  # Halo chooses its own tiles, if it needs any
            arguments, keywords = (), {}
        ours = partial(self._on_engine, operation, x, *arguments, **keywords)
        picture_of = partial(Picture.of, channels_last=False)
        return self.patch.attempt(operation, x, ours, stock, picture_of)

    def _on_engine(
        self,
        operation: str,
        x: Tensor,
        *arguments: Any,
        output_buffer: Tensor | None = None,
        device: torch.device | None = None,
        **keywords: Any,
    ) -> Tensor:
        if arguments or keywords:
            raise Declined(f"{operation} was given options that Halo does not know")
        if self.name != operation:
            wrapper_checks.check_tiling(self.name, self.model, type(self.model))
        network, device = network_of(self.model, operation), torch.device(device or x.device)
        work = Work(self.patch, operation, self.model, network, device, x.dtype, x)
        result = output_buffer
        if result is None:
            clips, *size, channels = work.result_shape
            dtype = network.result_dtype or x.dtype
            result = torch.empty((clips, channels, *size), dtype=dtype, device=work.device)
        work.run(None, Filled(result.movedim(1, -1), value_ranges.IDENTITY))
        return network.postprocess(result, x.shape)
