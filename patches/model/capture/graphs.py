"""Keeps each block's CUDA graphs for one sampling, for as long as its weights stay in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import comfy.cli_args
import torch
from torch import Tensor

from ....engine.blocks import Bound, Graphs, Runner
from ...memory import allocation_graph
from ..failures import failure
from ..report import count

if TYPE_CHECKING:
    from .replay import _Host

#: A block whose weights have moved this often would spend more on capturing than graphs save.
_MOST_BINDINGS = 4
#: A step that makes graphs is slower than stock's, and it takes this many in all to repay that.
_LEAST_STEPS = 3


def is_brief(sigmas: object) -> bool:
    """Whether a sampling with this schedule ends before graphs would have paid."""
    return isinstance(sigmas, Tensor) and len(sigmas) - 1 < _LEAST_STEPS


def graphs_for(device: torch.device, is_dynamic: bool) -> BlockGraphs | None:
    is_off = device.type != "cuda" or getattr(comfy.cli_args.args, "disable_cuda_graphs", False)
    return None if is_off else BlockGraphs(device, is_dynamic)


def _is_capturing() -> bool:
    """Whether the model is being called within a graph of ComfyUI's or of another pack's."""
    return torch.cuda.is_current_stream_capturing()


class BlockGraphs:
    """A block's graphs name its weights' addresses, so they are dropped when those change."""

    def __init__(self, device: torch.device, is_dynamic: bool) -> None:
        self._graphs = Graphs(device, weights_make_room=is_dynamic)
        #: By the block, and by what runs its plan.
        self._bound: dict[Hashable, dict[Runner, Bound]] = {}
        self._bindings: Counter[Hashable] = Counter()
        self._served: set[Hashable] = set()
        self._called: set[Hashable] = set()
        self._is_running = False
        #: Why there are no graphs for the rest of the sampling.
        self.failure: str | None = None

    @property
    def summary(self) -> list[str]:
        """The report's line, if there is anything to say."""
        if self.failure:
            return [f"CUDA graphs: off, because {self.failure}"]
        blocks = count(len(self._served), "block")
        return [f"CUDA graphs: for {blocks}, where the CPU set the pace"] * bool(self._served)

    @property
    def peak_bytes(self) -> int:
        """The most VRAM that the graphs have held."""
        return self._graphs.peak_bytes

    def close(self) -> None:
        """Gives back all memory."""
        self._bound.clear()
        self._graphs.drop_workspace()

    def _may_run(self, host: _Host) -> bool:
        # Another pack's attention may call a block, while the workspace is in use.
        return not (self._is_running or host.binding is None or host.watch or _is_capturing())

    def bound(self, block: Hashable, runner: Runner, host: _Host) -> Bound | None:
        """Gives the graphs for this call, if it is to have any. The host must be lending."""
        bound = self._bound[block].get(runner) if block in self._bound else None
        if host.binding is None or (bound and bound.binding != host.binding):
            self._bound.pop(block, None)
            bound = None
        # What streams, and through which slot, is settled only once every block has been called.
        is_unsettled = host.streams and block not in self._called
        self._called.add(block)
        if is_unsettled or not self._may_run(host):
            return None
        is_spent = self.failure or self._bindings[block, runner] >= _MOST_BINDINGS
        if bound or is_spent or not self._graphs.are_for(runner):
            return bound
        self._bindings[block, runner] += 1
        if not self._graphs.has_room_for(runner):
            self.close()
        try:
            with allocation_graph.paused():
                bound = self._graphs.bind(runner, host.binding, host)
        except Exception as error:  # Cancel is not one
            self.failure = failure(error)
            self.close()
            return None
        self._bound.setdefault(block, {})[runner] = bound
        self._served.add(block)
        return bound

    def run(
        self, bound: Bound | None, runner: Runner, inputs: Sequence[Tensor], host: _Host
    ) -> list[Tensor]:
        if bound:
            self._is_running = True
            try:
                return bound.run(inputs, host)
            finally:
                self._is_running = False
        # A run that waits for the card would seem to be paced by the CPU.
        if self._may_run(host) and not (host.choices and host.choices.waits):
            return self._graphs.run_timed(runner, inputs, host)
        return runner.run(inputs, host, host.watch)
