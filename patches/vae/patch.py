"""What a patched VAE knows of itself, and the rule that stock runs wherever Halo does not."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ...kernels_native import settings
from ..families import Unrecognised
from ..guards import wrapper_checks
from ..memory import allocation_graph, vram
from ..records import AUTOMATIC, CallRecord, Picture, StrictError, publish
from . import reading, targets
from .options import Options

_OPERATIONS = ("decode", "encode")
_log = logging.getLogger("halo")
_Result = TypeVar("_Result")


class Declined(Exception):
    """Stock must run instead. The message says why."""


class StrangeInput(Declined):
    """Stock may take it. If not, this message is clearer than stock's."""


class Final(Exception):
    """Carries an error that stock would not mend, or that the user has asked for, to the caller."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self._errors = [error]

    def take(self) -> Exception:
        """Gives the error up. One that its own traceback leads to would keep the VAE alive."""
        return self._errors.pop()


@dataclass
class Patch:
    """A patched VAE's ``halo`` attribute."""

    #: The wrapper that was patched.
    stock: Any
    options: Options
    #: The id of the node that made it, or AUTOMATIC.
    owner: str | None = None

    @property
    def budget_name(self) -> str:
        return "HALO_VRAM_BUDGET_GB" if self.owner == AUTOMATIC else "vram_budget_gb"

    @property
    def place(self) -> str:
        """Where the user has set the options, to follow one's name in a message."""
        if self.owner == AUTOMATIC:
            return "where ComfyUI is started"
        return f"on Halo Patch VAE (node {self.owner})" if self.owner else "in patch_vae"

    @property
    def family_name(self) -> str | None:
        return reading.family_name(self._model)

    @property
    def _model(self) -> Any:
        """Another pack's wrapper may have none."""
        return getattr(self.stock, "first_stage_model", None)

    @property
    def active(self) -> bool:
        return len(self._obstacles()) < len(_OPERATIONS)

    @property
    def summary(self) -> str:
        obstacles, name = self._obstacles(), self.family_name
        if len(obstacles) == len(_OPERATIONS):
            reasons = ", and ".join(dict.fromkeys(obstacles.values()))
            return f"Not patched: {reasons}. ComfyUI's own code runs."
        proviso = ""
        if targets.is_compiling(self.stock.device, self.stock.vae_dtype):
            proviso = ", once its kernels are compiled and tested"
        elif reason := self._slower_than_stock():
            return f"{name}: ComfyUI's own code runs, because {reason}."
        for theirs, reason in obstacles.items():
            (ours,) = set(_OPERATIONS) - {theirs}
            rest = f"ComfyUI's own {theirs} runs, because {reason}"
            return f"{name}: {ours} runs on Halo{proviso}. {rest}."
        return f"{name}: decode and encode run on Halo{proviso}."

    def _slower_than_stock(self) -> str | None:
        try:
            return targets.slower_than_stock(self.stock.device, self.stock.vae_dtype)
        except Exception as error:
            if not vram.is_out_of_memory(error) and not isinstance(error, MemoryError):
                raise
        return None  # the self-test found no room, and the first call runs it again

    def _obstacles(self) -> dict[str, str]:
        found, model = {}, self._model
        for operation in _OPERATIONS:
            try:
                wrapper_checks.check_instance(self.stock, operation)
                wrapper_checks.check_wrapper(self.stock, type(self.stock), operation, model)
                reading.network_of(model, operation)
            except Unrecognised as error:
                found[operation] = str(error)
        return found

    def attempt(
        self,
        operation: str,
        x: Any,
        ours: Callable[[], _Result],
        stock: Callable[[], _Result],
        picture_of: Callable[[Any], Picture],
    ) -> _Result:
        """``ours()``, or else ``stock()`` with a record of why. Cancel is not an Exception."""
        final, is_strange = list[Exception](), False
        try:
            with allocation_graph.paused():  # a preview may decode in the middle of a sampling
                return ours()
        except Final as carrier:
            final.append(carrier.take())
        except (Declined, Unrecognised, settings.SettingError) as declined:
            reason, is_strange = str(declined), isinstance(declined, StrangeInput)
        except Exception as error:
            if vram.is_out_of_memory(error):
                reason = "memory ran out before Halo could start"
            else:
                _log.exception("Halo: a %s failed. Please report this.", operation)
                reason = f"Halo failed ({type(error).__name__}: {error})"
        # Out here, no traceback keeps the failed attempt's tensors alive.
        if final:
            raise final.pop()
        if settings.strict():
            raise StrictError(f"ComfyUI's own {operation} would have to run: {reason}")

        start = time.perf_counter()
        try:
            result = stock()
        except Exception as error:
            if is_strange and not vram.is_out_of_memory(error):
                raise ValueError(reason) from error
            raise
        record = CallRecord(
            operation=operation,
            family=self.family_name or "VAE",
            backend="stock",
            route="",
            precision="",
            shape=tuple(getattr(x, "shape", ())),
            plan="",
            seconds=time.perf_counter() - start,
            peak_bytes=0,
            budget_bytes=self.options.budget_bytes,
            fallbacks=(reason,),
            ran_stock=True,
            **picture_of(result if operation == "decode" else x)._asdict(),
        )
        publish(record, self.owner)
        return result
