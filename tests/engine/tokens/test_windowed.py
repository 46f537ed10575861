"""Windowed programs, against a plain-torch LTX 2.5 that holds the whole clip."""

import pytest
import torch
from halo_support import seeded_latent, transformers
from halo_support.plain_ltx25 import PlainLTX25

from comfy_halo.engine import tokens
from comfy_halo.engine.ir import Size
from comfy_halo.engine.plan import BudgetTooSmall
from comfy_halo.engine.tokens import memory, rings
from comfy_halo.engine.tokens.noise import Noise
from comfy_halo.engine.tokens.windowed_plan import WindowedPlan
from comfy_halo.kernels_native.frame_io import ValueMap
from comfy_halo.patches.families import recognise
from comfy_halo.patches.memory import COMFY_PINNING
from comfy_halo.patches.vae.lent_weights import LentWeights
from comfy_halo.patches.vae.outputs import Frames, Streamed

CPU, GIB = torch.device("cpu"), 2**30
RELEASED = {
    "stage_channels": [2048, 1024, 512, 512, 256],
    "stage_depths": [4, 6, 4, 2, 8],
    "stage_kernels": [[3, 7, 7], [3, 7, 7], [3, 5, 5], [3, 5, 5]],
    "upsamples": [[[1, 2, 2], 2], [[2, 1, 1], 2], [[2, 2, 2], 1], [[2, 2, 2], 2]],
    "stage5_kernel": [11, 11, 11],
}


def _check(run_plan, model, latent, *plans):
    network, expected = recognise(model).decode, model.decode(latent)
    target = tokens.TokenTarget.of(network.program, CPU, torch.float32)
    for numbers in plans:
        plan = WindowedPlan(Size(*latent.shape[2:]), target, network.program, *numbers)
        actual = run_plan(model, network, plan, latent)
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=1e-4, msg=lambda m, p=plan: f"{p}: {m}"
        )


def test_the_plain_model_is_comfyuis(plain_ltx25):
    if not transformers.has_ltx25():
        pytest.skip("needs ComfyUI 0.33")
    real = transformers.seeded_ltx25(transformers.SMALL_LTX25, dtype=torch.float32)
    latent = seeded_latent(2, 1, 2, batch=2, channels=128)
    expected = real.first_stage_model.decode(latent)
    torch.testing.assert_close(plain_ltx25.decode(latent), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("size", "batch"), [((1, 1, 1), 1), ((1, 2, 3), 2), ((2, 1, 2), 2)])
def test_stills_batches_and_clips_smaller_than_a_window(run_plan, plain_ltx25, size, batch):
    latent = seeded_latent(*size, batch=batch, channels=128)
    _check(run_plan, plain_ltx25, latent, (32, 8, 1), (8, 4, 2))


def test_steps_of_any_length(run_plan, plain_ltx25):
    plans = (32, 8, 1), (16, 4, 1), (8, 4, 1), (5, 2, 1), (1, 1, 1)
    _check(run_plan, plain_ltx25, seeded_latent(9, 1, 1, channels=128), *plans)


@pytest.mark.parametrize("large_frame", [1, 10**6])
def test_bands(run_plan, plain_ltx25, monkeypatch, large_frame):
    monkeypatch.setattr(rings, "_LARGE_FRAME_TOKENS", large_frame)
    _check(run_plan, plain_ltx25, seeded_latent(3, 5, 1, channels=128), (32, 8, 2), (8, 4, 5))


def test_halos_that_wait_in_ram(run_plan):
    model = PlainLTX25(transformers.SMALL_LTX25 | {"stage_depths": [1, 1, 1, 1, 5]})
    model.load_state_dict(transformers.seeded_transformer(model, torch.bfloat16))
    latent = seeded_latent(4, 2, 1, batch=2, channels=128)
    _check(run_plan, model.eval(), latent, (8, 4, 1, True), (1, 1, 2, True))


def test_uneven_bands_are_streamed_as_whole_frames(plain_ltx25, monkeypatch):
    monkeypatch.setattr(memory, "_BLOCK_VALUES", 10_000)
    latent, network = seeded_latent(2, 5, 1, channels=128), recognise(plain_ltx25).decode
    expected, blocks = plain_ltx25.decode(latent).movedim(1, -1), []
    target = tokens.TokenTarget.of(network.program, CPU, torch.float32)
    plan = WindowedPlan(Size(2, 5, 1), target, network.program, 32, 8, 4)
    assert len({len(band[-1][-1]) for band in plan.bands}) > 1
    output = Streamed(Frames(blocks.append), expected.shape, ValueMap(), CPU)
    clips = network.prepare(latent, CPU, torch.float32).movedim(1, -1)
    weights = LentWeights(plain_ltx25, CPU, torch.float32, network.derived)
    tokens.run(plan, weights, CPU, clips, output.destination(plan, True), bool, COMFY_PINNING)
    torch.testing.assert_close(torch.cat(blocks), expected[0], rtol=0, atol=1e-4)


def test_the_released_model_fits_the_same_memory_at_any_length():
    with torch.device("meta"):
        program = recognise(PlainLTX25(RELEASED)).decode.program
    target = tokens.TokenTarget.of(program, CPU, torch.bfloat16)
    short, long = (tokens.fit(program, Size(n, 22, 40), 1, target, None) for n in (64, 256))
    assert short.bytes == long.bytes
    assert tokens.fit(program, Size(16, 22, 40), 1, target, 4 * GIB).memory.spilled > GIB
    for size, budget in ((Size(16, 22, 40), 4 * GIB), (Size(31, 34, 60), 6 * GIB)):
        assert tokens.fit(program, size, 1, target, budget).bytes <= budget
    with pytest.raises(BudgetTooSmall) as refusal:
        tokens.fit(program, size, 1, target, GIB)
    assert tokens.fit(program, size, 1, target, refusal.value.floor).band_count > 1


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1000, 1_500_001, 30_000_000, 2**30 + 5, 3 * 241 * 1088 * 1920])
def test_parts_of_noise_are_torchs_own(count):
    device, dtype = torch.device("cuda", 0), torch.bfloat16
    generator = torch.Generator(device).manual_seed(0)
    whole = torch.randn(count, generator=generator, dtype=dtype, device=device)
    noise, length = Noise(count, 0, dtype, device), min(count // 3, 3_000_000)
    for start in (0, count // 2 - length // 2, count // 5, count - length):
        assert torch.equal(noise.values(start, start + length), whole[start : start + length])
