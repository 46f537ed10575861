"""One failed kernel costs only the work that needs it, and the record says so."""

import functools
from types import SimpleNamespace

import pytest
import torch
from halo_support import FAMILIES

from comfy_halo.engine.ir import Size, steps
from comfy_halo.engine.plan.plan import Problem, draft
from comfy_halo.engine.plan.tiling import Tiling
from comfy_halo.kernels_native.attention import ATTENTION
from comfy_halo.kernels_native.catalog import VARIANTS, sources, variants_in
from comfy_halo.kernels_native.catalog.variants import KERNEL_GROUPS
from comfy_halo.kernels_native.conv import CONVOLUTION, ConvProblem, FilterShape
from comfy_halo.kernels_native.dispatch import Backend, autotune, select, selftest
from comfy_halo.kernels_native.dispatch.registry import OPS
from comfy_halo.kernels_native.linear import INT8_LINEAR
from comfy_halo.kernels_native.runtime import loader, prebuilt
from comfy_halo.patches.families import recognise
from comfy_halo.patches.vae import targets

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
CARD = torch.device("cuda", 0)
WIDE_WINOGRAD, MMA_WINOGRAD = "halo_conv_wgmma_n96_r8_f4", "halo_conv_mma_n32_r24_f4"


@pytest.fixture
def wrong(driver, monkeypatch):
    """The kernels that fail their cases, on a Hopper card that gets the self-test."""
    names = set()
    kernels = {name: (sources.digest(v.source()), ["sm_90a"]) for name, v in VARIANTS.items()}
    module = SimpleNamespace(
        cuda_version=13000, families=KERNEL_GROUPS, kernels=kernels, function=lambda name: 1
    )
    monkeypatch.delenv("HALO_BACKEND", raising=False)
    monkeypatch.setattr(prebuilt, "_import", lambda: module)
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(selftest, "TESTED_CAPABILITIES", ())
    monkeypatch.setattr(selftest, "_verdicts", {})
    monkeypatch.setattr(selftest, "check", lambda c, _: "wrong" if names & {*c.kernels} else None)
    monkeypatch.setattr(autotune, "cudnn_is_faster", lambda *_, room: False)
    return names


@functools.cache
def wan_decoder():
    spec = FAMILIES["wan21"]
    with spec.architecture(spec.dim) as build, torch.device("meta"):
        return recognise(build()).decode.program


def decode():
    """A Wan decode's plan, the kernel of each of its convolutions, and its record's fallbacks."""
    choice = targets.choose(wan_decoder(), CARD, torch.bfloat16, "full", 0)
    plan = draft(Problem(wan_decoder(), Size(3, 4, 4), 1, choice.target), Tiling()).finish(None)
    configs = {step.config for step in plan.steps if isinstance(step, steps.Pack)}
    return plan, {c.tile.name if c.is_native else "torch" for c in configs}, choice.notes


def test_with_no_failure_there_is_no_fallback_and_the_plan_names_its_tiles(wrong):
    plan, kernels, notes = decode()
    assert WIDE_WINOGRAD in kernels and kernels <= set(variants_in("conv_wgmma")) and not notes
    assert "rows on wgmma 8x16x96" in plan.describe()


def test_a_failed_attention_kernel_leaves_the_convolutions_on_wgmma(wrong):
    wrong.add("halo_attention_c384")
    plan, kernels, (note,) = decode()
    assert plan.target.backend.name == "wgmma" and kernels <= set(variants_in("conv_wgmma"))
    assert "attention layers run on mma, because halo_attention_c384 failed" in note
    attention = [step for step in plan.steps if isinstance(step, steps.Attend)]
    assert attention and not any(step.workspace(plan.target) for step in attention)
    assert select(CARD).select(ATTENTION, 512).kernels.is_native


def test_failed_wgmma_convolutions_leave_the_other_ops_on_wgmma(wrong):
    wrong.update(variants_in("conv_wgmma"))
    plan, kernels, (note,) = decode()
    assert plan.target.backend.name == "mma" and kernels <= set(variants_in("conv_mma"))
    assert "the mma back end runs, because halo_conv_wgmma" in note
    assert select(CARD).select(ATTENTION, 384).kernels.tier == "wgmma"
    assert select(CARD).select(INT8_LINEAR).kernels.tier == "wgmma"


@pytest.mark.parametrize(
    ("failed", "takes_over", "where"),
    [([WIDE_WINOGRAD], MMA_WINOGRAD, "mma"), ([WIDE_WINOGRAD, MMA_WINOGRAD], "torch", "torch")],
)
def test_a_failed_tile_costs_only_the_layers_that_need_it(wrong, failed, takes_over, where):
    wrong.update(failed)
    plan, kernels, (note,) = decode()
    assert plan.target.backend.name == "wgmma" and not kernels & wrong
    assert takes_over in kernels and kernels & set(variants_in("conv_wgmma"))
    assert f"convolution layers run on {where}, because {failed[-1]} failed" in note
    for step in plan.steps:
        if isinstance(step, steps.Pack) and not step.config.is_native:
            assert (step.config.shape.dtype, step.config.shape.winograd_m) == (torch.bfloat16, 1)


def test_a_failed_norm_leaves_a_vae_to_stock_and_conv3d_on_wgmma(wrong):
    wrong.add("halo_norm_f1")
    assert "halo_norm_f1 failed" in targets.slower_than_stock(CARD, torch.float16)
    assert select(CARD).select(CONVOLUTION).kernels.tier == "wgmma"


def test_an_op_loads_only_its_own_kernels_and_only_when_asked(wrong):
    backend = select(CARD)
    assert backend is select(CARD) and not loader._device(0).functions
    kernels = backend.select(INT8_LINEAR).kernels
    assert set(loader._device(0).functions) == set(kernels.variants)
    assert str(kernels.tile) == "wgmma 128x256x128, 4 stages"


def test_a_problem_that_no_kernel_takes_is_no_failure():
    shape = FilterShape(32, 32, (1, 5, 5), torch.float16)
    found = Backend("wgmma").select(CONVOLUTION, ConvProblem(shape))
    assert not found.kernels.is_native and "3 taps" in found.reason and not found.failure


def test_every_kernel_belongs_to_an_op():
    assert {name for op in OPS for each in op.native for name in each.variants} == set(VARIANTS)
