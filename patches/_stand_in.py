"""The patched VAE's ``first_stage_model``, for callers that go past the wrapper's own methods."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..engine.run import into
from . import _memory
from ._call import Declined, Patch, Work


class StandIn:
    """Is the real model in everything but ``decode`` and ``encode``, and never changes it."""

    def __init__(self, model: torch.nn.Module, patch: Patch) -> None:
        self.halo_model, self.halo = model, patch

    def __getattr__(self, name: str) -> Any:
        if name in ("halo_model", "halo"):  # while being copied
            raise AttributeError(name)
        return getattr(self.halo_model, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.halo_model(*arguments, **keywords)

    def decode(self, z: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return self._run("decode", z, arguments, keywords)

    def encode(self, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return self._run("encode", x, arguments, keywords)

    def decode_tiled(self, z: Tensor, *tiling: Any, **keywords: Any) -> Tensor:
        return self.decode(z)

    def encode_tiled(self, x: Tensor, *tiling: Any, **keywords: Any) -> Tensor:
        return self.encode(x)

    def _run(
        self, operation: str, x: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Tensor:
        try:
            if arguments or set(keywords) - {"output_buffer", "device"}:
                raise Declined(f"{operation} was given options that Halo does not know")
            if torch.is_grad_enabled() and x.requires_grad:
                raise Declined("gradients are wanted")
            return self._on_engine(operation, x, **keywords)
        except Declined as declined:
            reason = str(declined)
        method = getattr(self.halo_model, operation)
        return self.halo.run_stock(operation, x, reason, lambda: method(x, *arguments, **keywords))

    def _on_engine(
        self,
        operation: str,
        x: Tensor,
        output_buffer: Tensor | None = None,
        device: torch.device | None = None,
    ) -> Tensor:
        work = Work(
            self.halo, operation, self.halo_model, torch.device(device or x.device), x.dtype, x
        )
        result = output_buffer
        if result is None:
            clips, *size, channels = work.result_shape
            result = torch.empty((clips, channels, *size), dtype=x.dtype, device=work.device)
        grant = _memory.plan_in_free_memory(work.call, work.device, self.halo.options.budget_bytes)
        _memory.check_ram(grant.plan, 0, operation)
        destination = into(result.movedim(1, -1))
        work.run(grant, lambda final: destination)
        return self.halo.half(operation).leave(result, x.shape)
