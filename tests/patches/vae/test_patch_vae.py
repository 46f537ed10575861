"""patch_vae in-process on the CPU: the wrapper's contract, bad input, and failure in mid-call."""

import copy
import gc
import threading
from dataclasses import replace

import pytest
import torch
from halo_support import seeded_latent, seeded_vae, synthetic_clip, worst_frame_psnr

from comfy_halo.engine.execute import executor
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import wrapper
from comfy_halo.patches.vae.reading import network_of
from comfy_halo.patches.vae.wrapper import decode_stream

LATENT = seeded_latent(3, 2, 3)


@pytest.fixture(autouse=True)
def _on_the_engine(monkeypatch):
    monkeypatch.setenv("HALO_BACKEND", "torch")
    with torch.inference_mode():
        yield


def _narrow(family="wan21", dim=16):
    return seeded_vae(family, dim=dim, dtype=torch.float32, device="cpu")


@pytest.fixture(scope="module")
def wan():
    return _narrow()


@pytest.fixture(scope="module")
def seedvr2():
    return _narrow("seedvr2", 32)


def _same(ours, stock):
    assert not records.latest()["ran_stock"]
    assert (ours.dtype, ours.device) == (stock.dtype, stock.device)
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["wan", "seedvr2"])
@pytest.mark.parametrize("frames", [1, 2, 7])
def test_encode_takes_odd_sizes_lengths_and_alpha(request, family, frames):
    stock = request.getfixturevalue(family)
    clip = torch.cat([synthetic_clip(frames, 27, 21), torch.ones(frames, 27, 21, 1)], dim=3)
    _same(patch_vae(stock).encode(clip), stock.encode(clip))


def test_batches_and_collapsed_latents(seedvr2):
    latent = seeded_latent(2, 2, 2, batch=2)
    _same(patch_vae(seedvr2).decode(latent.flatten(1, 2)), seedvr2.decode(latent))


def test_the_stand_in_is_right_without_the_wrappers_class(wan):
    plain = copy.copy(wan)
    plain.first_stage_model = patch_vae(wan).first_stage_model
    _same(plain.decode(LATENT), wan.decode(LATENT))
    assert plain.get_sd().keys() == wan.get_sd().keys()


def test_unrecognised_range_mappings_are_still_applied(wan):
    changed = copy.copy(wan)
    changed.process_output = lambda image: image.tanh_()
    changed.process_input = lambda image: image.square()
    clip = synthetic_clip(5, 16, 16)
    _same(patch_vae(changed).decode(LATENT), changed.decode(LATENT))
    _same(patch_vae(changed).encode(clip), changed.encode(clip))


def test_weight_patches_are_seen(wan):
    changed = copy.copy(wan)
    changed.patcher = wan.patcher.clone()
    key = "decoder.middle.0.residual.2.weight"
    changed.patcher.add_patches({key: (torch.full_like(wan.get_sd()[key], 0.01),)}, 1.0)
    expected = changed.decode(LATENT)
    assert worst_frame_psnr(wan.decode(LATENT), expected) < 60
    _same(patch_vae(changed).decode(LATENT), expected)


def test_patching_twice_replaces_the_options(wan):
    before = dict(vars(wan))
    twice = patch_vae(patch_vae(wan, vram_budget_gb=1), vram_budget_gb=2)
    assert twice.halo.options.vram_budget_gb == 2
    assert twice.halo.stock.first_stage_model is wan.first_stage_model
    assert vars(wan) == before
    _same(twice.decode(LATENT), wan.decode(LATENT))


def test_comfyui_is_told_the_plans_need(wan):
    patched = patch_vae(wan)
    patched.decode(LATENT)
    assert patched.memory_used_decode(LATENT.shape, torch.float32) == records.latest()["peak_bytes"]


@pytest.mark.parametrize("budget", [0, 0.07])
def test_without_kernels_stock_runs_and_says_why(wan, monkeypatch, budget):
    monkeypatch.delenv("HALO_BACKEND")
    patched = patch_vae(wan, vram_budget_gb=budget)
    assert "NVIDIA GPU" in patched.halo.summary
    assert torch.equal(patched.decode(LATENT), wan.decode(LATENT))
    assert records.latest()["ran_stock"] and "NVIDIA GPU" in records.latest()["fallbacks"][0]
    assert ("vram_budget_gb does not apply" in records.latest()["fallbacks"][0]) == bool(budget)


def test_another_activation_is_noticed():
    stock = _narrow()
    stock.first_stage_model.decoder.head[1] = torch.nn.Tanh()
    assert torch.equal(patch_vae(stock).decode(LATENT), stock.decode(LATENT))
    assert "head.1 has the class Tanh" in records.latest()["fallbacks"][0]


@pytest.mark.parametrize(
    ("options", "latent", "message"),
    [
        ({"precision": "int8"}, LATENT, "precision is 'int8'"),
        ({"vram_budget_gb": float("nan")}, LATENT, "vram_budget_gb is nan"),
        ({"if_too_large": "tile"}, LATENT, "if_too_large is 'tile'"),
        ({"vram_budget_gb": 0.01, "if_too_large": "stop"}, LATENT, r"at least 0\.\d\d GiB"),
        ({}, LATENT * torch.nan, "come from the sampler"),
        ({}, torch.zeros(1, 48, 2, 4, 4), "another model"),
        ({}, LATENT[:, :, :0], "too small"),
    ],
)
def test_bad_input_names_its_cause(wan, options, latent, message):
    with pytest.raises(ValueError, match=message):
        patch_vae(wan, **options).decode(latent)


@pytest.mark.parametrize("spoil", [torch.nan, torch.inf])
@pytest.mark.parametrize("family", ["wan", "seedvr2"])
def test_a_spoiled_latent_gives_every_frame_that_stock_gives(request, family, spoil, caplog):
    stock, latent, frames = request.getfixturevalue(family), seeded_latent(4, 2, 3, batch=2), []
    latent[0, 0, 2, 0, 0] = spoil
    expected = stock.decode(latent)
    kept = expected.isfinite()
    assert kept[0, :5].all() and kept[1].all() and not kept.all()
    decode_stream(patch_vae(stock), latent, lambda block: frames.append(block.clone()))
    for result in (patch_vae(stock).decode(latent), torch.cat(frames).view_as(expected)):
        _same(result[kept], expected[kept])
    assert "sampler" in records.latest()["fallbacks"][-1]
    assert any(r.levelname == "WARNING" and "sampler" in r.message for r in caplog.records)


def test_an_input_that_only_stock_knows_goes_to_stock(wan):
    clip = (synthetic_clip(1, 16, 16) > 0.5).int()
    assert torch.equal(patch_vae(wan).encode(clip), wan.encode(clip))
    assert "floating-point" in records.latest()["fallbacks"][0]


def test_a_shape_that_only_stock_knows_goes_to_stock(wan, monkeypatch):
    """Later ComfyUI takes more shapes than a reader was written for."""
    network = network_of(wan.first_stage_model, "decode")
    stricter = replace(network, preprocess=lambda z: z.flatten(1, 2))
    monkeypatch.setattr(wrapper, "network_of", lambda model, operation: stricter)
    assert torch.equal(patch_vae(wan).decode(LATENT), wan.decode(LATENT))
    assert "has shape" in records.latest()["fallbacks"][0]


@pytest.mark.plants_failure
def test_a_fault_in_the_engine_costs_speed_and_no_frame(wan, monkeypatch, caplog):
    patched, frames = patch_vae(wan), []
    patched.decode(LATENT)
    _fail_once(monkeypatch, IndexError("a planted fault"), after=1)
    decode_stream(patched, LATENT, lambda block: frames.append(block.clone()))
    torch.testing.assert_close(torch.cat(frames), wan.decode(LATENT)[0], rtol=0, atol=1e-4)
    assert records.latest()["ran_stock"] and "planted fault" in records.latest()["fallbacks"][0]
    assert "Traceback" in caplog.text


def test_a_consumers_error_is_not_taken_for_halos(wan):
    def full_disk(block):
        calls.append(len(block))
        raise OSError("no space")

    calls = []
    with pytest.raises(OSError, match="no space"):
        decode_stream(patch_vae(wan), LATENT, full_disk)
    assert len(calls) == 1


def _fail_once(monkeypatch, error, after):
    emit, calls = executor._Executor.emit, iter(range(10**6))

    def failing(self, step):
        if next(calls) == after:
            raise error
        emit(self, step)

    monkeypatch.setitem(executor._HANDLERS, executor.steps.Emit, failing)


def test_running_out_of_memory_retries_exactly_and_streams_each_frame_once(wan, monkeypatch):
    latent, patched, frames = seeded_latent(3, 12, 24), patch_vae(wan), []
    patched.decode(LATENT)
    _fail_once(monkeypatch, torch.OutOfMemoryError("CUDA out of memory"), after=2)
    decode_stream(patched, latent, lambda block: frames.append(block.clone()))
    record = records.latest()
    assert "smaller plan" in str(record["fallbacks"]) and "bands" in record["plan"]
    _same(torch.cat(frames), wan.decode(latent)[0])


def test_a_cancel_leaves_no_arena_and_no_thread(wan, monkeypatch):
    import comfy.model_management as management

    def arenas():
        return sum(type(o) is torch.Tensor and o.dtype == torch.uint8 for o in gc.get_objects())

    patched = patch_vae(wan)
    patched.decode(LATENT)
    before = arenas(), threading.active_count()
    management.interrupt_current_processing()
    with pytest.raises(management.InterruptProcessingException) as kept:
        patched.decode(LATENT)
    assert kept.tb is not None and (arenas(), threading.active_count()) == before
    _same(patched.decode(LATENT), wan.decode(LATENT))
