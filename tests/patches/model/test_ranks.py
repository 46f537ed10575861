"""Two ranks with gloo. Whatever Halo does on one of them, its collectives are those of stock."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from halo_support.diffusion import worst_token

from comfy_halo.patches.model.capture.journal import Journal

pytestmark = pytest.mark.slow

FUSED = ["leaves", "unknown results"]
FAULTS = [
    *("a check fails", "memory runs out", "written in place"),
    *("a capture fails", "a later capture fails"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the loopback interface has another name")
    folder, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("two_ranks.py")
    settings = {"GLOO_SOCKET_IFNAME": "lo", "HALO_BACKEND": "torch", "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        subprocess.Popen([sys.executable, script, str(rank), folder], env=os.environ | settings)
        for rank in range(2)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", [*FUSED, "one rank on stock", *FAULTS, "override", "callback"])
def test_each_rank_has_stocks_collectives_and_result(ranks, case):
    for rank in ranks:
        (expected, stock_collectives), (got, collectives), _, _ = rank[case]
        assert collectives == stock_collectives
        assert len(collectives) >= 4
        assert worst_token(got, expected, channels=1) < 1e-4


@pytest.mark.parametrize("case", FUSED)
def test_blocks_stay_fused_around_their_collectives(ranks, case):
    for rank in ranks:
        assert re.search(r"2 \w+ blocks: fused around [\w ]+ \(forward of \w+\)", rank[case][2])


@pytest.mark.parametrize("case", FAULTS)
def test_only_the_rank_that_fails_falls_back_and_it_says_why(ranks, case):
    (*_, failed, faults), (*_, other, _) = (rank[case] for rank in ranks)
    assert faults == 1
    assert "memory ran out" in failed or "Halo failed" in failed
    assert "blocks: fused around" in other


@pytest.mark.parametrize("case", ["override", "callback"])
def test_a_block_with_a_leaf_that_is_no_module_runs_its_own_code(ranks, case):
    assert "may talk to other ranks" in ranks[0][case][2]


def test_a_leaf_that_changed_its_input_gives_an_error_and_no_wrong_result():
    journal = Journal()
    journal.call(torch.nn.ReLU(inplace=True), torch.ones(2))
    with pytest.raises(RuntimeError, match="changed its input in place"), journal.undone():
        pass
