"""What happens on a card that the project has not tested: compile, self-test, time, remember.

NVRTC's images would never run here, so a label stands in for each, and the source runs emulated.
torch's convolution on the CPU stands in for cuDNN's, and the tests say how long each takes.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import halo_emulation
import pytest
import torch
import torch.nn.functional as F
from halo_support import ROOT, result_psnr, seeded_latent, seeded_vae
from halo_support.kernels import linears_on

from comfy_halo.kernels_native.catalog.variants import VARIANTS
from comfy_halo.kernels_native.conv import reference as conv_reference
from comfy_halo.kernels_native.conv.spec import FilterShape
from comfy_halo.kernels_native.dispatch import autotune, trial_layer
from comfy_halo.kernels_native.dispatch.selection import select
from comfy_halo.kernels_native.runtime import loader, nvrtc
from comfy_halo.patches import patch_vae, records

CPU, HALF = torch.device("cpu", 0), torch.float16
LAYER = FilterShape(32, 32, (3, 3, 3), HALF, winograd_m=4)


def image_of(name, architecture):
    return f"\x7fELF {name} {architecture}".encode()


def run_timed_launches_once(patch, card):
    """A timing repeats its launches, and here a repeat only has to move the clock."""
    best_seconds, launch, seen = trial_layer.best_seconds, card.launch, set()

    def timed_launch(variant, grid, *rest):
        if (variant.name, grid) in seen:
            card.clock += card.milliseconds_for(variant.name)
        else:
            launch(variant, grid, *rest)
            seen.add((variant.name, grid))

    def timing(work, device):
        with mock.patch.object(card, "launch", timed_launch):
            return best_seconds(work, device)

    patch.setattr(trial_layer, "best_seconds", timing)


@contextlib.contextmanager
def restarted(capability, ours=100, fp16_sums=100, cudnn=100):
    """A process that has only the cache, and what a convolution takes in it, in milliseconds."""
    conv3d = F.conv3d

    def timed_conv3d(*arguments, **options):
        card.clock += cudnn
        return conv3d(*arguments, **options)

    def noted_compile(compiler, variant, architecture):
        card.compiled.append(variant.name)
        return nvrtc.Compiled(image_of(variant.name, architecture), "")

    with halo_emulation.plug_in(capability) as card, pytest.MonkeyPatch.context() as patch:
        card.compiled = []
        card.milliseconds_for = lambda name: (
            0 if "conv_mma" not in name else fp16_sums if name.endswith("half") else ours
        )
        patch.delenv("HALO_BACKEND", raising=False)
        patch.setattr(conv_reference, "F", SimpleNamespace(conv3d=timed_conv3d, linear=F.linear))
        patch.setattr(nvrtc.Nvrtc, "compile", noted_compile)
        patch.setattr(autotune, "FP16_ACCUMULATE_SHAPE", LAYER)
        run_timed_launches_once(patch, card)
        yield card


def verdicts():
    return {
        "back end": [select(CPU, HALF).name, select(CPU, HALF).reason],
        "cuDNN is faster": autotune.cudnn_is_faster(LAYER, CPU),
        "fp16 sums pay": autotune.fp16_accumulate_pays(CPU),
    }


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """An sm_86 card after its first use, what was found, and the cache that is left."""
    if reason := halo_emulation.unavailable():
        pytest.skip(reason)
    try:
        loader.compiler()
    except nvrtc.NvrtcError as error:
        pytest.skip(f"needs NVRTC: {error}")
    cache = tmp_path_factory.mktemp("kernel_cache")
    with pytest.MonkeyPatch.context() as patch, restarted(86, fp16_sums=60, cudnn=50) as card:
        patch.setenv("HALO_KERNEL_CACHE", str(cache))
        return card, verdicts(), cache


@pytest.fixture(autouse=True)
def _own_copy_of_the_cache(first_use, tmp_path, monkeypatch):
    monkeypatch.setenv("HALO_KERNEL_CACHE", str(shutil.copytree(first_use[2], tmp_path / "cache")))


def test_every_kernel_is_compiled_once_and_run(first_use):
    card, found, _ = first_use
    assert found == {"back end": ["mma", ""], "cuDNN is faster": True, "fp16 sums pay": True}
    groups = "conv_mma", "conv_pack", "norm", "frame_io"
    needed = [name for name, variant in VARIANTS.items() if variant.group in groups]
    assert sorted(card.compiled) == sorted(set(card.launched)) == sorted(needed)
    assert all(card.images[name] == image_of(name, "sm_86") for name in needed)


def report_second_use():
    # Taken again, both timings would go the other way.
    with restarted(86, fp16_sums=200, cudnn=200) as card:
        print(json.dumps([verdicts(), card.compiled, card.launched]))


def test_another_process_compiles_and_runs_nothing(first_use):
    script = "import conftest, test_first_use; test_first_use.report_second_use()"
    folders = os.pathsep.join(map(str, (ROOT / "tests", Path(__file__).parent, *sys.path)))
    options = {"env": os.environ | {"PYTHONPATH": folders}, "cwd": ROOT / "tests", "timeout": 300}
    printed = subprocess.check_output([sys.executable, "-c", script], **options)
    assert json.loads(printed) == [first_use[1], [], []]


@pytest.mark.parametrize(("cudnn", "wins"), [(200, False), (95, False), (85, True)])
def test_cudnn_has_to_win_clearly(cudnn, wins):
    layer = dataclasses.replace(LAYER, in_channels=16)
    with restarted(86, cudnn=cudnn) as card:
        assert autotune.cudnn_is_faster(layer, CPU) is wins
        assert card.launched
    with restarted(86, cudnn=1 if not wins else 1000) as card:
        assert autotune.cudnn_is_faster(layer, CPU) is wins
        assert not card.launched


@torch.inference_mode()
def test_a_decode_leaves_to_cudnn_the_layers_that_it_wins():
    stock, narrow = (
        seeded_vae("wan21", dim=8, dtype=dtype, device="cpu") for dtype in (torch.float32, HALF)
    )
    latent = seeded_latent(2, 2, 3)
    with restarted(86, cudnn=1) as card:
        ours, record = patch_vae(narrow).decode(latent), records.latest()
    assert record["backend"] == "mma" and record["route"].startswith("NVRTC") and not card.compiled
    assert any("cuDNN runs layers" in note for note in record["fallbacks"])
    assert result_psnr("decode", ours, stock.decode(latent)) > 55


@pytest.mark.parametrize(("capability", "fp8"), [(86, "torch"), (89, "mma")])
def test_linears_run_where_the_card_has_their_instructions(capability, fp8):
    with restarted(capability) as card:
        chosen = [linears_on(CPU, is_fp8) for is_fp8 in (False, True)]
    assert [each.name for each in chosen] == ["mma", fp8]
    assert fp8 == "mma" or "sm_89" in chosen[1].reason
    needed = {n for n, v in VARIANTS.items() if v.runs_on(capability) and "linear" in v.group}
    assert set(card.launched) == needed


def test_turing_runs_our_norms_around_cudnn():
    with restarted(75) as card:
        backend = select(CPU, HALF)
        assert backend.name == "cudnn" and "sm_80" in backend.reason
    assert set(card.launched) == {name for name, each in VARIANTS.items() if each.runs_on(75)}


def test_a_kernel_that_a_card_gets_wrong_is_off_until_a_restart(tmp_path):
    with restarted(86) as card:
        card.headers = Path(shutil.copytree(card.headers, tmp_path / "csrc"))
        header = card.headers / "linear" / "sm80_mma.cuh"
        header.write_text(header.read_text().replace("a, b0, b1)", "a, b1, b0)"))
        backend = linears_on(CPU, is_fp8=False)
        assert backend.name == "torch" and "mma_int8 failed its self-test" in backend.reason
    with restarted(86) as card:
        assert linears_on(CPU, is_fp8=False).name == "mma"
        assert card.launched and not card.compiled
