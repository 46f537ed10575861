"""A printed plan tells where its buffers lie, and what each step does with them."""

import re

from comfy_halo.engine.plan.plan import draft
from comfy_halo.engine.plan.tiling import Tiling


def test_a_listing_has_every_buffer_step_and_transfer(call_of):
    drafted = draft(call_of("seedvr2", "decode", 2, 5, 200), Tiling(band_rows=2))
    plan = drafted.finish(drafted.least_budget)
    header, buffers, steps = re.split(r"\n(?:buffers|steps):\n", plan.describe())
    assert str(plan) in header and "\n" not in str(plan)
    assert f"{plan.placement.arena_bytes:,} bytes of arena" in header

    sizes = [int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes", buffers)]
    assert sizes == [buffer.bytes for buffer in drafted.liveness.last]
    lines = re.findall(r"^ *(\d+)  (\w+)(.*)", steps, re.MULTILINE)
    assert [(int(n), kind) for n, kind, _ in lines] == [
        (index, type(step).__name__) for index, step in enumerate(plan.steps)
    ]
    offsets = {}
    for (_, _, rest), step, moves in zip(lines, plan.steps, plan.placement.moves, strict=True):
        offsets.update(moves.places)
        shown = {int(offset, 16) for offset in re.findall(r"@(\w+)", rest)}
        assert shown == {offsets[buffer] for buffer in step.reads() + step.writes()}
    assert steps.count(" fetch ") == sum(len(moves.fetches) for moves in plan.placement.moves) > 0
    assert steps.count(" spill ") == sum(len(moves.spills) for moves in plan.placement.moves)
    assert "Convolve decoder.conv_in" in steps
