"""Tiled programs, on MiniMax H3's own class."""

import functools

import pytest
import torch
from halo_support import architectures, seeded_latent, transformers

from comfy_halo.engine import tokens
from comfy_halo.engine.ir import Size
from comfy_halo.engine.plan import BudgetTooSmall
from comfy_halo.engine.tokens.tiled_plan import TiledPlan
from comfy_halo.patches.families import recognise

CPU, GIB = torch.device("cpu"), 2**30


@functools.cache
def _model():
    model = transformers.seeded_h3(2, 2, dtype=torch.float32).first_stage_model
    model.tile_size, model.tile_overlap_min = 64, 16
    return model


def _check(run_plan, latent, group, batch):
    model = _model()
    network = recognise(model).decode
    target = tokens.TokenTarget.of(network.program, CPU, torch.float32)
    plan = TiledPlan(Size(*latent.shape[2:]), target, network.program, group, batch)
    actual = run_plan(model, network, plan, latent)
    torch.testing.assert_close(actual, model.decode(latent), rtol=0, atol=1e-5)


@pytest.mark.parametrize("frames", [1, 2, 3, 6, 7, 8, 11, 12, 13])
def test_every_tail(run_plan, frames):
    _check(run_plan, seeded_latent(frames, 2, 1, channels=24), 2, 1)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (4, 4), (3, 9), (5, 5), (8, 7), (11, 4)])
@pytest.mark.parametrize("frames", [1, 2])
def test_one_tile_and_tiles_that_cross(run_plan, frames, height, width):
    _check(run_plan, seeded_latent(frames, height, width, channels=24), 4, 2)


@pytest.mark.parametrize(("group", "batch"), [(1, 1), (3, 1), (4, 4), (7, 2), (16, 3)])
def test_groups_across_chunks_and_clips(run_plan, group, batch):
    _check(run_plan, seeded_latent(9, 5, 6, batch=2, channels=24), group, batch)


def test_tiles_and_frames_are_where_stock_has_them():
    with architectures.minimax(32) as build, torch.device("meta"):
        model = build()
    for cells in range(1, 300):
        starts = tokens.tile_starts(cells, 16, 4)
        assert [16 * start for start in starts] == model.split_tiles(16 * cells)[0]


def test_the_released_model_fits_the_same_memory_at_any_length():
    with architectures.minimax(32, 36, 32) as build, torch.device("meta"):
        program = recognise(build()).decode.program
    target = tokens.TokenTarget.of(program, CPU, torch.float16)
    short, long = (tokens.fit(program, Size(n, 48, 84), 1, target, None) for n in (37, 10_007))
    assert short.bytes == long.bytes
    squeezed = tokens.fit(program, short.size, 1, target, int(1.5 * GIB))
    assert squeezed.bytes <= 1.5 * GIB and squeezed.cost < 1.05 * short.cost
    with pytest.raises(BudgetTooSmall) as refusal:
        tokens.fit(program, short.size, 1, target, GIB // 8)
    assert tokens.fit(program, short.size, 1, target, refusal.value.floor).bytes < 0.7 * GIB
