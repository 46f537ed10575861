"""Halo equals stock on blocks that nobody has written: random lists of steps, from a seed."""

import importlib.util
import random
import sys
from pathlib import Path

import pytest
import torch
from halo_support.diffusion import patcher_of, sampling, seeded_block

from comfy_halo.engine.blocks import fuse
from comfy_halo.patches import patch_model

pytestmark = pytest.mark.usefixtures("on_cpu", "small_tiles")
SEEDS = range(60)


@pytest.fixture
def mutant(monkeypatch):
    path = Path(__file__).with_name("mutant_block.py")
    spec = importlib.util.spec_from_file_location("comfy.ldm.mutant", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def steps_of(mutant, seed):
    draw = random.Random(seed)
    names = [
        name[5:] for name in vars(mutant.Block) if name.startswith("step_") and "state" not in name
    ]
    chosen = draw.choices(names, k=draw.randint(2, 7)) + ["state"] * (seed % 4 == 0)
    draw.shuffle(chosen)
    return [
        (name, draw.choice([0, 0, 1, 2]), draw.randrange(5), draw.randrange(2520))
        for name in chosen
    ]


def observed(mutant, steps, seed, patch):
    """All that a caller can see of three calls of two blocks, and Halo's summary."""
    blocks = [
        seeded_block(lambda ops: mutant.Block(steps, ops), None, torch.float32, "cpu") for _ in "ab"
    ]
    mutant.calls, mutant.KEPT[:], seen = 0, [], []
    torch.manual_seed(seed), random.seed(seed)
    patcher = patch(patcher_of(*blocks))

    def forward(options, call):
        batch, tokens = 1 + (seed + call // 2) % 2, 24
        both = torch.randn(batch, tokens, 2, mutant.WIDTH)
        x, other = [
            (both[:, :, 0].clone(), both[:, :, 1].clone()),
            both.unbind(2),
            (both[:, :, 0].clone(),) * 2,
        ][max(seed % 5 - 2, 0)]
        modulation = torch.randn(batch, mutant.GROUPS, mutant.WIDTH) / 2
        rope = torch.randn(1, tokens, 1, mutant.WIDTH // mutant.HEADS // 2, 2, 2) / 2
        for index, block in enumerate(blocks):
            options |= {"index": index, "flag": call == 1}
            result, rest = block(x, other, modulation, rope, options)
            tensors = [x, other, result, *rest["also"]]
            seen.extend(each.clone() for each in tensors)
            # Which tensors share memory shows when one of them is written.
            result[:, 2].add_(1), rest["also"][0][:, 3].neg_()
            seen.extend(each.clone() for each in tensors)
            x = result.div_(result.std())

    with sampling(patcher) as call:
        for number in range(3):
            call(lambda options, number=number: forward(options, number))
    return seen, patcher.get_attachment("halo")


@pytest.mark.parametrize("seeds", [SEEDS[first::4] for first in range(4)], ids=str)
def test_halo_equals_stock_on_every_mutant(mutant, seeds):
    for seed in seeds:
        steps = steps_of(mutant, seed)
        want, _ = observed(mutant, steps, seed, lambda patcher: patcher)
        got, report = observed(mutant, steps, seed, patch_model)
        for ours, theirs in zip(got, want, strict=True):
            worst = (ours - theirs).norm(dim=-1).max() / theirs.norm(dim=-1).mean()
            assert worst < 2e-3, (seed, steps, report.summary)
        is_pure = all(name != "state" for name, *_ in steps)
        assert ("2 Block blocks: fused" in report.summary) == is_pure, (seed, steps, report.summary)


def test_a_wrong_rule_is_caught_and_costs_only_speed(mutant, monkeypatch):
    monkeypatch.setattr(fuse._Rules, "_table_less_one", fuse._Rules._table)
    steps = [("modulate", 0, 0, 1), ("residual", 0, 2, 4)]
    want, _ = observed(mutant, steps, 0, lambda patcher: patcher)
    got, report = observed(mutant, steps, 0, patch_model)
    torch.testing.assert_close(got, want)
    assert "because its fused steps gave another result" in report.summary
