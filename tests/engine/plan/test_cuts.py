"""Plans for the card: full tiles, and prices in its own rates."""

from itertools import combinations

import pytest

from comfy_halo.engine.ir import Convolve, first_view
from comfy_halo.engine.plan import cost, fit
from comfy_halo.engine.plan.cuts import row_work
from comfy_halo.kernels_native.dispatch import Rates
from comfy_halo.kernels_native.util import GIB, round_up

#: A family, its lowest frames, height and width, and falling budgets in GiB.
CASES = [
    ("wan21", (9, 90, 160), (24, 5, 4, 3, 2, 1.5)),
    ("wan21", (5, 135, 240), (24, 7, 5, 3, 2)),
    ("seedvr2", (3, 90, 160), (24, 7, 5, 4)),
    ("wan22", (5, 44, 80), (24, 5, 4)),
    ("flux", (1, 256, 256), (24, 4, 3)),
]


def multiplied(rows, config):
    """mma deals a ragged tile's rows to its warps, one at least, and so to four tensor cores."""
    (down, across), rest = config.tile.warps, rows % config.tile.rows
    return rows - rest + (rest and max(round_up(rest, 4 // across), down))


def work(plan, counted=lambda rows, config: rows):
    total = 0
    for part, times in plan.parts:
        steps = [plan.steps[index] for index in part]
        for job in (job for step in steps if isinstance(step, Convolve) for job in step.jobs):
            rows, width, _ = first_view(job.outputs).shape
            total += times * counted(rows, job.config) * width * row_work(job.config)
    return total


@pytest.mark.parametrize(("family", "size", "budgets"), CASES)
def test_bands_fill_their_tiles_and_more_vram_is_never_more_work(call_of, family, size, budgets):
    call = call_of(family, "decode", *size)
    plans = [fit(call, int(budget * GIB)) for budget in budgets]
    done = [work(plan, multiplied) for plan in plans]
    assert len({plan.tiling for plan in plans}) > 1
    assert all(roomy <= 1.002 * tight for roomy, tight in combinations(done, 2))
    assert max(done) < 1.03 * work(plans[0])


def test_spills_cost_a_slow_card_a_smaller_share_of_its_time(call_of):
    call = call_of("seedvr2", "decode", 3, 90, 160)
    roomy, tight = fit(call, None), fit(call, 4 * GIB)

    def slowdown(*rates):
        return cost(tight, Rates(*rates)) / cost(roomy, Rates(*rates))

    assert slowdown(1.3e13, 3.6e11, 2.5e10) < 1.15 < slowdown(2.5e14, 3e12, 2.5e10)
    assert slowdown(1.3e13, 3.6e11, 1.5e9) > 1.15
