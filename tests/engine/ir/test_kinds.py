"""No kind of stage or step can be skipped silently, and planning stands apart from running."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import pytest
import torch

from comfy_halo.engine.execute import executor
from comfy_halo.engine.ir import steps
from comfy_halo.engine.ir.axes import Size
from comfy_halo.engine.ir.program import Program
from comfy_halo.engine.ir.stages import Input, Output, Stage, StageBase, Upsample
from comfy_halo.engine.ir.target import Target
from comfy_halo.engine.plan.placement.liveness import Liveness
from comfy_halo.engine.plan.schedule import schedule
from comfy_halo.engine.plan.tiling import Tiling
from comfy_halo.kernels_native.dispatch.backend import Backend

TARGET = Target(Backend("torch"), torch.float32, torch.float32)


@dataclass(frozen=True)
class _HalfDescribed(StageBase):
    source: int
    channels: int

    def sources(self):
        return (self.source,)

    def size(self, source):
        return source


class _Described(_HalfDescribed):
    def rows_read(self, rows):
        return (rows,)

    def frames_read(self, frame, source_frames):
        return (frame,)

    def source_norm(self):
        return None


def _schedule(stage):
    return schedule(Program((Input(8), stage), Output(1, 8)), Size(1, 4, 4), 1, TARGET, Tiling())


def test_a_stage_that_does_not_say_what_it_reads_cannot_be_made():
    with pytest.raises(TypeError, match=r"frames_read.*rows_read"):
        _HalfDescribed(0, 8)


def test_a_stage_with_no_lowering_is_refused():
    with pytest.raises(TypeError, match="no case for _Described"):
        _schedule(_Described(0, 8))
    with pytest.raises(ValueError, match="upsample"):
        _schedule(Upsample(0, 8))


def test_a_step_that_does_not_say_what_it_reads_is_refused():
    class Untold(NamedTuple):
        inputs: list

        def writes(self):
            return []

    with pytest.raises(AttributeError, match="reads"):
        Liveness([Untold([])])


def test_every_kind_is_in_its_union_and_every_step_has_behaviour_and_a_handler():
    ours = {kind for kind in StageBase.__subclasses__() if kind.__module__ != __name__}
    assert ours == set(get_args(Stage))
    classes = [each for each in vars(steps).values() if isinstance(each, type)]
    kinds = {kind for kind in classes if issubclass(kind, tuple) and hasattr(kind, "reads")}
    assert kinds == set(get_args(steps.Step)) == set(executor._HANDLERS)
    behaviour = {name for name in vars(steps.StepBehaviour) if not name.startswith("_")}
    assert all(behaviour <= set(vars(kind)) for kind in kinds)


def _buffers_within(value):
    if hasattr(value, "buffer"):
        return {value.buffer}
    return set().union(*map(_buffers_within, value)) if isinstance(value, list | tuple) else set()


def test_every_buffer_that_a_step_holds_is_among_its_reads_and_writes(call_of):
    seen = set()
    for family, operation in (("cogvideox", "decode"), ("hunyuan15", "encode")):
        program, size, clips, target = call_of(family, operation, 2, 3, 2, "torch")
        for step in schedule(program, size, clips, target, Tiling(band_rows=2)):
            seen.add(type(step))
            assert _buffers_within(step) == {*step.reads(), *step.writes()}
    assert seen == set(get_args(steps.Step))
