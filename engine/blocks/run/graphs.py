"""Decides which plans run as CUDA graphs in one sampling, and keeps their workspace.

Graphs cost a copy of a block's inputs and outputs, and memory that is held between calls. So a plan
gets them only where the card is seen to wait for the CPU. Its results are the same bits either way.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ....kernels_native.runtime import cuda_graph
from .bound import Bound
from .runner import Host, Runner
from .stage import Stage

#: The CPU sets the pace if the card takes less than this many times as long over a run. The rest of
#: a block's call, and ComfyUI's loop, take the CPU's time too.
_CPU_BOUND = 1.4
#: Anything may hold the CPU up in one run, and needless graphs cost more the larger their workspace
#: is. So the CPU must set the pace in one more run for each of this many bytes.
_BYTES_A_RUN = 48 << 20
#: This is under half of the least that ComfyUI leaves free for a sampling. Where weights make room
#: as it is needed, a workspace may be twice as large.
_MOST_BYTES = 400 << 20


class _Pace:
    """One run, as the CPU and the card each took it."""

    def __init__(self) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._events[0].record()
        self._seconds = -time.perf_counter()

    def stop(self) -> None:
        self._seconds += time.perf_counter()
        self._events[1].record()

    def is_cpu_bound(self) -> bool | None:
        """None until the card has finished, which is never waited for."""
        if not self._events[1].query():
            return None
        return bool(
            self._events[0].elapsed_time(self._events[1]) / 1000 < _CPU_BOUND * self._seconds
        )


class Graphs:
    def __init__(self, device: torch.device, weights_make_room: bool) -> None:
        self._device, self._weights_make_room = device, weights_make_room
        self._paces: dict[Runner, list[_Pace]] = {}
        self._verdicts: dict[Runner, bool] = {}
        self._stages: dict[Runner, Stage] = {}
        self._workspace: Tensor | None = None
        #: The size of the largest workspace so far.
        self.peak_bytes = 0

    def run_timed(self, runner: Runner, inputs: Sequence[Tensor], host: Host) -> list[Tensor]:
        """Runs the plan from its traces. The weights must be on the card."""
        paces = self._paces.setdefault(runner, [])
        if runner.recorded is None or len(paces) >= self._runs_to_time(runner):
            return runner.run(inputs, host)
        pace = _Pace()
        outputs = runner.run(inputs, host)
        pace.stop()
        paces.append(pace)
        return outputs

    def are_for(self, runner: Runner) -> bool:
        if runner not in self._verdicts:
            found = [pace.is_cpu_bound() for pace in self._paces.get(runner, ())]
            if not found or len(found) < self._runs_to_time(runner) or None in found:
                return False
            self._verdicts[runner] = all(found)
        return self._verdicts[runner]

    def _runs_to_time(self, runner: Runner) -> int:
        places = runner.places
        is_taken = self.can_take(runner, self._weights_make_room)
        return 1 + places.bytes // _BYTES_A_RUN if places and is_taken else 0

    @staticmethod
    def can_take(runner: Runner, weights_make_room: bool = False) -> bool:
        most = _MOST_BYTES * (2 if weights_make_room else 1)
        return runner.places is not None and runner.places.bytes <= most

    def has_room_for(self, runner: Runner) -> bool:
        assert runner.places is not None
        return self._workspace is None or runner.places.bytes <= len(self._workspace)

    def drop_workspace(self) -> None:
        """It is freed with the last ``Bound`` that was made so far."""
        self._workspace = None
        self._stages.clear()

    def bind(self, runner: Runner, binding: Hashable, host: Host) -> Bound:
        """There must be room. No two of the results may run at once, since they share it."""
        places = runner.places
        assert places is not None
        if self._workspace is None:
            has_bf16 = any(whole.dtype == torch.bfloat16 for whole in places.starts)
            cuda_graph.prepare(self._device, torch.bfloat16 if has_bf16 else torch.float16)
            self._workspace = torch.empty(places.bytes, dtype=torch.uint8, device=self._device)
            self.peak_bytes = max(self.peak_bytes, places.bytes)
        if runner not in self._stages:
            self._stages[runner] = Stage(runner.plan, places, self._workspace)
        return Bound(runner, self._stages[runner], binding, host)
