"""The methods that stand in for a block's and a layer's, and how they are put in and taken out.

They are on the tree only while the model is being called, and never over another pack's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...kernels_native import fp8_linear, int8_linear
from ..quantized import borrow, format_obstacle, lent_layer
from .capture import (
    DEPENDS_ON_POSITION,
    FallBack,
    NoGain,
    Replayer,
    StandIn,
    StartAgain,
    Structure,
    has_own,
)
from .failures import failure
from .operands import NOT_HANDED_OVER, call_obstacle, gguf, is_training
from .report import NO_GAIN, STOCK_IS_FASTER, BlockEntry, Entry, Path, Work, stock
from .supply import gguf_pins
from .timing import TIMED_ROWS, is_stock_faster

if TYPE_CHECKING:
    from .sampling import Sampling


class Method(StandIn):
    """Outside ``installed`` it is the class's method, since another pack may have kept it."""

    def __init__(self, module: Any, name: str = "forward") -> None:
        self.module, self.name, self.is_installed = module, name, False

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self.module), self.name).__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        """Another pack may inspect it as it would the bound method."""
        if name not in ("__func__", "__self__", "__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)


@contextmanager
def installed(methods: Sequence[Method]) -> Iterator[None]:
    done = []
    try:
        for method in methods:
            if not method.is_installed and not has_own(method.module, method.name):
                own = vars(method.module)
                done.append((method, own, own.get(method.name)))
                own[method.name], method.is_installed = method, True
        yield
    finally:
        for method, own, before in done:
            method.is_installed = False
            if own.get(method.name) is method:
                del own[method.name]
                if before is not None:
                    own[method.name] = before


def on_kernels(module: Any, x: Tensor) -> Tensor | None:
    """A quantized layer's result, or None if ComfyUI lends its weight in another form."""
    comfy.ops.run_every_op()
    with borrow(module, x.dtype, x.device) as loan:
        if (layer := lent_layer(module, loan, x.device)) is None:
            return None
        weight, scale, bias, group, input_scale = layer[:5]
        if layer.is_fp8:
            return fp8_linear(x, weight, scale, bias, x.dtype, input_scale)
        return int8_linear(x, weight, scale, bias, x.dtype, group > 0, group)


class LayerForward(Method):
    """A linear layer outside any plan. A quantized one runs on the kernels, and all are counted."""

    def __init__(self, module: Any, entry: Entry | None, sampling: Sampling, work: Work) -> None:
        super().__init__(module)
        self._work = work
        self._entry = entry if entry and entry.kernels else None
        self._bf16_entry = entry if entry and entry.decoded == "BF16" else None
        self._settings = sampling.settings
        self._structure: Structure | None = None
        self._reason: str | None = None
        #: Whether ComfyUI's own code is faster, by the bit length of the rows.
        self._outrun: dict[int, bool] = {}
        if self._entry and sampling.is_compiled:
            self._refresh()

    def _refresh(self) -> None:
        if self._structure is None or not self._structure.holds():
            self._structure = Structure(self.module, self._settings)
            code = self._structure.foreign.get(0)
            self._reason = f"it runs {code}" if code else None
            if self._entry and not code:
                self._reason = format_obstacle(self.module)

    def _fallback_reason(self, entry: Entry, x: Tensor) -> str | None:
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling:
            self._refresh()
        if reason := entry.failure or self._reason or call_obstacle(self.module, x):
            return reason
        if is_compiling:
            return STOCK_IS_FASTER.reason if entry.is_outrun else None
        rows = min(x.shape[:-1].numel(), TIMED_ROWS)
        if (size := rows.bit_length()) not in self._outrun:
            self._outrun[size] = is_stock_faster(self.module, on_kernels, rows, x.dtype, x.device)
        return STOCK_IS_FASTER.reason if self._outrun[size] else None

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_installed or torch.compiler.is_compiling():
            return self._forward(input, *args, **kwargs)
        self._work.total += input.numel() * self.module.out_features
        return self._settings.supply.run_alone(
            self.module, input, lambda x: self._forward(x, *args, **kwargs), is_kept=True
        )

    def _forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        entry = self._entry
        if self.is_installed and entry:
            try:
                if reason := self._fallback_reason(entry, input):
                    entry.ran = stock(reason)
                elif (result := on_kernels(self.module, input)) is None:
                    entry.ran = stock(NOT_HANDED_OVER)
                else:
                    entry.ran = Path(entry.kernels)
                    return result
            except Exception as error:  # Cancel is not one
                entry.failure = failure(error)
                entry.ran = stock(entry.failure)
        elif self.is_installed and self._bf16_entry and not torch.compiler.is_compiling():
            self._refresh()
            is_plain = not (self._reason or args or kwargs or is_training(input))
            if is_plain and (result := gguf.in_bf16(self.module, input)) is not None:
                gguf_pins.pin(self.module, input.device)
                self._bf16_entry.ran = Path("16 bits, read where it lies")
                return result
        return self.stock(input, *args, **kwargs)


class BlockForward(Method):
    """A module with several linear layers. If it cannot be captured, its children may be."""

    def __init__(self, module: nn.Module, name: str, entry: BlockEntry, sampling: Sampling) -> None:
        super().__init__(module, name)
        self._entry, self._sampling = entry, sampling.weakly
        self._replayer = Replayer(module, name, sampling.settings, sampling.captures)

    def _within(self, module: nn.Module) -> AbstractContextManager[object]:
        return installed(self._sampling.inside(module))

    def _as_stock(self, work: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._entry.fallback_reason, self._entry.has_run = NO_GAIN, True
        self._sampling.report.inside.total += work
        return self.stock(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_installed or torch.compiler.is_compiling():
            return self.stock(*args, **kwargs)
        sampling, replayer = self._sampling, self._replayer
        shape = args[0].shape if args and isinstance(args[0], Tensor) else None
        report, kind = sampling.report, (type(self.module), shape)
        if kind in sampling.gainless:
            return self._as_stock(sampling.gainless[kind], args, kwargs)
        if not (reason := report.block_failure or sampling.fallback_reason()):
            try:
                result = replayer(args, kwargs, self._within)
                sampling.note(self._entry, replayer)
                if replayer.journal:
                    replayer.journal.clear()
                return result
            except NoGain as verdict:
                reason, work = NO_GAIN, verdict.work
            except FallBack as fallback:
                reason = str(fallback)
            except Exception as error:  # Cancel is not one
                if replayer.is_in_leaf or isinstance(error, StartAgain):
                    raise
                sampling.give_up(reason := failure(error))
                if replayer.has_effects and not replayer.journal:
                    raise StartAgain from None
        if reason is NO_GAIN:
            if shape is not None:
                sampling.gainless[kind] = work
            return self._as_stock(work, args, kwargs)
        self._entry.fallback_reason, self._entry.has_run = reason, True
        # Such blocks are a U-Net's, whose parts are so small that fusing each would cost time.
        inside = sampling.inside(self.module, has_blocks=reason != DEPENDS_ON_POSITION)
        with installed(inside), replayer.journal.undone() if replayer.journal else nullcontext():
            return self.stock(*args, **kwargs)
